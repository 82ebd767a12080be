"""The common random stream and the rank's own, without any process or Trainer."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import seed_everything

from lightning_lockstep.data.random_streams import RandomStreams


@pytest.fixture(autouse=True)
def generators_put_back(monkeypatch):
    monkeypatch.setattr("os.environ", {})  # `seed_everything` writes to it
    bits = np.random.get_bit_generator()
    with torch.random.fork_rng():
        yield
    np.random.set_bit_generator(bits)


def streams_of(rank, seed=0):
    agreement = SimpleNamespace(
        rank=rank,
        size=3,
        world=SimpleNamespace(device=torch.device("cpu")),
        exchange=lambda name, own: [own] * 3,
        broadcast_object=lambda name, own: own,
    )
    if seed is not None:
        seed_everything(seed, verbose=False)
    streams = RandomStreams(agreement)
    streams.split()
    return streams


def draw():
    """Odd numbers of normal draws, since Python and NumPy keep the second of each pair."""
    return torch.randn(()).item(), random.gauss(0, 1), np.random.randn()


def own_draw(streams):
    with streams.own():
        return draw()


def are_all_different(draws):
    return all(len(set(column)) == len(draws) for column in zip(*draws, strict=True))


def test_the_common_stream_is_one_process_s_whatever_the_own_one_draws():
    seed_everything(0, verbose=False)
    expected = [draw() for _ in range(700)]  # past the end of a twister's state, so its first word is used
    streams = streams_of(1)
    assert [own_draw(streams) and draw() for _ in range(700)] == expected


def test_own_streams_differ_by_rank_from_the_common_one_and_from_step_to_step():
    draws = []
    for rank in range(3):
        streams = streams_of(rank)
        draws += [own_draw(streams) for _ in range(3)]
    assert are_all_different([*draws, draw()])


@pytest.mark.parametrize(("place", "seed"), enumerate([torch.manual_seed, random.seed, np.random.seed]))
def test_seeding_a_generator_seeds_the_own_one_even_with_the_same_seed_again(place, seed):
    streams, draws = streams_of(1), []
    for number in (5, 5, 6):
        seed(number)
        draws.append(own_draw(streams))
    assert draws[0][place] == draws[1][place] != draws[2][place]
    assert are_all_different([values[:place] + values[place + 1 :] for values in draws])


def test_a_hook_that_seeds_for_a_while_and_puts_the_state_back_does_not_repeat_the_other_steps_draws():
    streams, seeded, others = streams_of(1), [], []
    for _ in range(4):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            seeded.append(own_draw(streams)[0])
        others.append(own_draw(streams))
    assert len(set(seeded)) == 1
    assert are_all_different(others)


def test_each_call_has_new_own_streams_even_if_nothing_drew_from_the_common_one():
    seed_everything(0, verbose=False)
    assert are_all_different([own_draw(streams_of(0, seed=None)) for _ in range(3)])


@pytest.mark.parametrize("hook_has_seeded", [False, True])
def test_a_captured_state_goes_on_alike(hook_has_seeded):
    streams = streams_of(2)
    own_draw(streams), draw()
    if hook_has_seeded:
        seed_everything(3, verbose=False)
    common, own = streams.freeze().states()
    expected = [own_draw(streams), draw(), own_draw(streams)]
    resumed = streams_of(2, seed=9)
    resumed.restore(common, own, own["tags"])
    assert [own_draw(resumed), draw(), own_draw(resumed)] == expected


def test_another_kind_of_bit_generator_is_split_too():
    np.random.set_bit_generator(np.random.PCG64(4))
    streams = streams_of(1, seed=None)
    own = [own_draw(streams) for _ in range(2)]
    assert np.random.rand() == np.random.RandomState(np.random.PCG64(4)).rand()
    assert are_all_different(own)


@pytest.mark.parametrize("function", [lambda: torch.rand(()), random.random, np.random.rand])
def test_the_checksum_shows_a_single_draw(function):
    streams = streams_of(0)
    for _ in range(700):
        before = streams.checksum()
        assert streams.checksum() == before
        function()
        assert streams.checksum() != before
