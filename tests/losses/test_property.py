"""Losses that are built at random from rows, reductions and tails. None may differ in silence."""

import random

import pytest
import torch
from torch.nn import functional as F

from tests.losses.in_turn import as_step, compare

# Each of these is positive, and has the shape (samples, steps).
ROWS = [
    lambda s, b: (s - b["y"]).square().sum(-1),
    lambda s, b: F.softplus(s[..., 0] * b["y"][..., 1]),
    lambda s, b: F.cross_entropy(s.transpose(1, 2), b["tokens"].clamp(min=0), reduction="none"),
    lambda s, b: torch.einsum("btc,btc->bt", s, b["y"]).abs() + 0.1,
    lambda s, b: s.softmax(1).permute(2, 1, 0)[1].T,
    lambda s, b: s.exp().cumsum(1).flatten(0, 1).norm(dim=1).view(len(s), -1),
    lambda s, b: (s @ s.mT).sigmoid().mean(2) * b["worth"][:, None],
]
RELATIONS = [
    lambda rows: (rows - rows.mean(0)).square() + 0.1,
    lambda rows: rows * rows.flip(0),
    lambda rows: rows * rows[torch.arange(len(rows)).roll(1)],
    lambda rows: rows.cumsum(0),
    lambda rows: (rows @ rows.T).softmax(1) @ rows,
    lambda rows: (rows / rows.max()).exp(),
]
REDUCTIONS = [
    lambda rows, b: rows.sum(),
    lambda rows, b: rows.mean(),
    lambda rows, b: rows.sum(1).mean(),
    lambda rows, b: rows.mean(0).square().sum(),
    lambda rows, b: rows.sum() / len(rows),
    lambda rows, b: rows.sum() / rows.numel(),
    lambda rows, b: rows[b["mask"]].mean(),
    lambda rows, b: rows.masked_select(b["mask"]).sum() / int(b["mask"].sum()),
    lambda rows, b: (rows * b["mask"]).sum() / b["mask"].sum(),
    lambda rows, b: torch.where(b["rare"], rows, 0.1).sum() / b["rare"].sum().clamp(min=1),
    lambda rows, b: ((rows * b["mask"]).sum(1) / b["mask"].sum(1)).mean(),
    lambda rows, b: b["worth"] @ rows[:, 0] / b["worth"].sum(),
    lambda rows, b: rows.max(),
    lambda rows, b: rows.norm(),
    lambda rows, b: rows.std(),
    lambda rows, b: torch.stack([row.max() for row in rows]).mean(),
]
UNARY = [
    torch.sqrt,
    torch.log1p,
    lambda value: value**1.5,
    lambda value: 0.5 * value,
    lambda value: value / 4,
    lambda value: 3 / (value + 1),
    lambda value: value.clamp(max=5.0) + 0.1 * value,
    lambda value: value * value.detach().tanh(),
    lambda value: value.reshape(1).mean(),
]
BINARY = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda first, second: first / (second + 1),
    lambda first, second: (first - second).square() + 0.1,
    lambda first, second: torch.stack([first, second]).sum(),
    lambda first, second: first.clone().add_(second, alpha=2),
]


def draw_loss(draw, may_relate, depth=3):
    if depth == 0 or draw.random() < 0.2:
        rows, reduction = draw.choice(ROWS), draw.choice(REDUCTIONS)
        relation = draw.choice(RELATIONS) if may_relate and draw.random() < 0.4 else torch.clone
        return lambda m, s, b: reduction(relation(rows(s, b)), b)
    first = draw_loss(draw, may_relate, depth - 1)
    if draw.random() < 0.4:
        unary = draw.choice(UNARY)
        return lambda m, s, b: unary(first(m, s, b))
    binary, second = draw.choice(BINARY), draw_loss(draw, may_relate, depth - 1)
    if draw.random() < 0.15:
        return lambda m, s, b: binary(first(m, s, b), m.gains.square().sum())
    return lambda m, s, b: binary(first(m, s, b), second(m, s, b))


def draw_counts(draw):
    ranks, most = draw.choice([2, 3]), draw.randint(2, 5)
    return [[most] * ranks, sorted((draw.randint(1, most) for _ in range(ranks)), reverse=True)]


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_a_loss_that_relates_no_samples_is_exact(first_seed):
    for seed in range(first_seed, first_seed + 50):
        draw = random.Random(seed)
        outcome = compare(as_step(draw_loss(draw, may_relate=False)), draw_counts(draw))
        assert outcome.is_exact and not outcome.notices, (seed, outcome)


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_any_loss_is_exact_or_gets_a_notice(first_seed):
    outcomes = {}
    for seed in range(first_seed, first_seed + 50):
        draw = random.Random(seed)
        outcomes[seed] = compare(as_step(draw_loss(draw, may_relate=True)), draw_counts(draw))
    assert [seed for seed, outcome in outcomes.items() if not outcome.is_exact and not outcome.notices] == []
    assert sum(not outcome.is_exact for outcome in outcomes.values()) > 10
