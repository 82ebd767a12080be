"""Each form of a loss is one process's, or gets one notice with its line and the cure."""

import re

import pytest
import torch

from lightning_lockstep.losses.recording.tape import Tape
from lightning_lockstep.losses.rules import choice
from tests.losses.forms import DOUBTFUL, EXACT, RELATING, by_token, contrastive, errors, masked
from tests.losses.in_turn import CLASSES, Outcome, as_step, compare

GIVE_UP = Tape.give_up

# Sizes of 3 and 5 are also those of the other axes, and a size of 1 broadcasts.
COUNTS = {
    "two ranks": [[4, 4], [4, 4], [3, 2]],
    "three ranks": [[2, 2, 2], [2, 2, 2], [2, 2, 1]],
    "sizes that coincide": [[3, 3], [5, 5], [5, 3]],
}


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("form", EXACT)
def test_it_is_one_process_s_with_no_notice(form, counts):
    outcome = compare(as_step(EXACT[form]), COUNTS[counts])
    assert outcome.is_exact and not outcome.notices, outcome


@pytest.mark.parametrize(
    "form", ["a sum", "a sum by the length", "masked", "indexed where a rank has nothing", "norms"]
)
def test_rows_that_are_padding_do_not_count(form):
    outcome = compare(as_step(EXACT[form]), [[4, 2], [4, 1]], pads=True)
    assert outcome.is_exact and not outcome.notices, outcome


@pytest.mark.parametrize("form", RELATING)
def test_a_term_that_relates_samples_is_named_once(form):
    outcome = compare(as_step(RELATING[form]), [[4, 4], [4, 4]])
    (notice,) = outcome.notices
    assert not outcome.is_exact
    assert re.match(r"A term of the loss, at forms\.py:\d+, relates samples", notice) and "gather" in notice


@pytest.mark.parametrize("form", DOUBTFUL)
def test_a_number_that_may_depend_on_the_batch_is_named_once(form):
    loss, words = DOUBTFUL[form]
    outcome = compare(as_step(loss), [[4, 4], [4, 4]] if "weights" in form else [[2, 2], [2, 2], [2, 2]])
    (notice,) = outcome.notices
    assert not outcome.is_exact and words in notice


def by_samples(loss, counts):
    """What one process computes if it takes `loss` on each rank's scores apart."""
    return lambda s: sum(loss(part) * len(part) for part in s.split(counts)) / sum(counts)


@pytest.mark.parametrize("combine", [torch.add, lambda *terms: torch.stack(terms).mean()])
@pytest.mark.parametrize("related", [contrastive, lambda s: (s - s.mean(0)).square().sum().sqrt()])
def test_a_related_term_counts_by_samples_and_the_others_stay_exact(related, combine):
    step = as_step(lambda m, s, b: combine(masked(s, b), 0.5 * related(s)))
    oracle = as_step(lambda m, s, b: combine(masked(s, b), 0.5 * by_samples(related, [4, 2])(s)))
    outcome = compare(step, [[4, 2], [4, 2]], oracle=oracle)
    assert outcome.is_exact and len(outcome.notices) == 1


def test_a_term_that_is_reduced_out_of_sight_counts_by_samples():
    hidden = torch.jit.trace(lambda s: s.square().mean(), torch.ones(2, 5, 3, dtype=torch.float64))
    outcome = compare(as_step(lambda m, s, b: masked(s, b) + hidden(s)), [[4, 2], [4, 2]])
    (notice,) = outcome.notices
    assert outcome.is_exact and "test_forms.py" in notice and "cannot be followed" in notice


@pytest.mark.parametrize(
    "term",
    [
        lambda m, s, b: errors(s, b)[b["rare"]].mean(),
        lambda m, s, b: (errors(s, b) * b["rare"]).mean(),
        lambda m, s, b: m.gains.square().sum(),
    ],
)
def test_a_term_that_only_some_ranks_have_data_for(term):
    def loss(m, s, b):
        return by_token(s, b) + (term(m, s, b) if b["rare"].any() else s.sum() * 0)

    outcome = compare(as_step(loss), [[3, 2], [4, 1]])
    (notice,) = outcome.notices
    assert outcome.is_exact and "only some ranks" in notice


def test_terms_that_are_each_other_s_alternatives_count_by_samples():
    def loss(m, s, b):
        if len(s) == 4:
            return masked(s, b)
        return by_token(s, b)

    def oracle(m, s, b):
        first, second = ({key: column[rows] for key, column in b.items()} for rows in (slice(4), slice(4, 6)))
        return (4 * masked(s[:4], first) + 2 * by_token(s[4:], second)) / 6

    assert compare(as_step(loss), [[4, 2]], oracle=as_step(oracle)).is_exact


def test_a_constant_stays_one_when_a_later_batch_has_its_size():
    def loss(m, s, b):
        return errors(s.view(len(s), -1, CLASSES), b).sum() / CLASSES

    assert compare(as_step(loss), [[4, 4], [3, 3]]) == Outcome(pytest.approx(0, abs=1e-12), [])


def test_a_sum_times_the_world_size_is_one_process_s_sum():
    def loss(world_size):
        return as_step(lambda m, s, b: errors(s, b).sum() * world_size)

    assert compare(loss(2), [[4, 4], [3, 1]], oracle=loss(1)) == Outcome(pytest.approx(0, abs=1e-12), [])


def test_a_sum_by_the_world_size_has_the_scale_that_ddp_gives_a_sum():
    def loss(m, s, b, world_size=2):
        return errors(s, b).sum() / world_size + s.abs().sum() / len(s)

    assert compare(as_step(loss), [[2, 2], [4, 4], [3, 1]]) == Outcome(pytest.approx(0, abs=1e-12), [])


def test_a_rule_that_fails_gives_a_notice_and_the_step_goes_on(monkeypatch):
    monkeypatch.setattr(Tape, "give_up", GIVE_UP)
    monkeypatch.setattr(choice, "follow_tail", None)
    outcome = compare(as_step(lambda m, s, b: 2 * errors(s, b).mean()), [[4, 2]])
    assert outcome.is_exact and ["cannot be followed" in notice for notice in outcome.notices] == [True]
