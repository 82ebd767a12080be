"""A mean over a batch, from its values on the parts that a rank has run one after the other."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.gradients.entropy import scalar
from lightning_lockstep.gradients.loss_graph import Terms
from lightning_lockstep.gradients.weighting import nonzero
from lightning_lockstep.metrics.means import Mean, Means, Whole, separate_means, weighted


class Piece(NamedTuple):
    """A value on one part of a batch, or on all of it. `rest` is the value less its `means`."""

    value: Scalar
    weight: Scalar
    rest: Scalar
    means: Means | None = None


def piece_of(value: torch.Tensor, terms: Terms, weight: Scalar, samples: int, stays_on_device: bool) -> Piece:
    """Read a value on one part of `samples` samples. Call this before the value's backward."""
    number = scalar(value, stays_on_device)
    if not terms.factors:
        return Piece(number, weight, number)
    return Piece(number, weight, *separate_means(number, terms, weight, BatchPlan.of([samples], 0)))


def pooled(pieces: Sequence[Piece]) -> Piece:
    """The value on the whole batch. The parts add up as ranks do."""
    weight, rest = sum(piece.weight for piece in pieces), sum(weighted(piece.rest, piece.weight) for piece in pieces)
    if not (found := [piece.means for piece in pieces if piece.means is not None]):
        return Piece(rest / nonzero(weight), weight, rest / nonzero(weight))
    by_term = zip_longest(*(each.terms for each in found), fillvalue=Mean(0.0, 0.0, 0.0, 0.0, 0.0))
    whole = Whole(*map(sum, zip(*(each.whole for each in found), strict=True)))
    means = Means(whole, [Mean(*map(sum, zip(*term, strict=True))) for term in by_term])
    return Piece(means.merged(rest, weight), weight, rest / nonzero(weight), means)
