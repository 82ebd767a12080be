"""Taking a loss apart into terms, and telling from a batch whole and in parts what kind each term is.

A *term* is what one reduction of a tensor to a number adds to the loss, and a *part* is one rank's samples. If a term
is a mean or a sum, its value for the whole batch is a linear combination of its values for the parts, with factors
that do not depend on the model's weights. Those factors tell its *kind*, which is one of the causes in `verdict`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lightning_lockstep import callers
from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.data.structures import tensors_in
from lightning_lockstep.verification.conditions import CallSite, Conditions, LossTerm, with_constant_draw

Values = dict[LossTerm, float]

_RELATIVE_ROUNDING = 1e-5
_ROUNDING_OF_TOTAL = 1e-7


class StepMode(TorchFunctionMode):
    """Applies `conditions` during one `training_step`, and keeps the step's reductions."""

    def __init__(self, conditions: Conditions) -> None:
        super().__init__()
        self._conditions = conditions
        self._reductions: dict[Any, tuple[LossTerm, torch.Tensor]] = {}
        self._turns = Counter[CallSite]()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if self._conditions.replaces_draws:
            result = with_constant_draw(function, args, kwargs, result)
        # A reduction makes one differentiable number out of several.
        if result.grad_fn is None or result.numel() != 1:
            return result
        if not any(each.requires_grad and each.numel() > 1 for each in tensors_in((args, kwargs))):
            return result
        site = _site()
        term = LossTerm(site, self._turns[site])
        self._turns[site] += 1
        self._reductions[result.grad_fn] = term, result.detach().clone()
        if {term, LossTerm(site)} & self._conditions.detached_terms:
            return result * 0 + result.detach()  # It stays in the graph, so backward runs even if all are detached.
        return result

    def values(self, loss: torch.Tensor) -> Values:
        """What each outermost reduction adds to `loss`."""
        found = []
        seen = set()
        nodes = [loss.grad_fn]
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            if node in self._reductions:
                found.append(node)
            else:
                nodes.extend(child for child, _ in node.next_functions)
        values: Values = defaultdict(float)
        if found:
            # Differentiate by graph edge, because `loss += ...` gives the first term's tensor another node and value.
            edges = [torch.autograd.graph.GradientEdge(node, 0) for node in found]
            factors = torch.autograd.grad(loss.sum(), edges, retain_graph=True)
            for node, factor in zip(found, factors, strict=True):
                term, value = self._reductions[node]
                values[term] += value.item() * factor.item()
        return values


def _site() -> CallSite:
    """The frames from the call up to `training_step`, without torch's and ours."""
    site = []
    for frame in callers.frames():
        name = callers.module_of(frame)
        if is_lightnings(name) and ".strategies." in name:
            break
        if callers.package_of(frame) not in ("torch", "lightning_lockstep"):
            site.append((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
    return tuple(site)


def kinds_of(
    wholes: Sequence[Values], parts: Sequence[Sequence[Values]], shares: Sequence[float]
) -> dict[LossTerm, str]:
    """Each term's cause, or "" if it combines by `shares`, as Lockstep combines a term that it cannot follow.

    A cause is only a suspicion, since Lockstep makes most other terms exact as well.

    `wholes` has the batch's values at several settings of the weights, and `parts` each part's at the same settings.
    """
    in_parts = {term for row in parts for values in row for term in values}
    in_wholes = {term for values in wholes for term in values}
    # A call that the whole batch makes more often than any part is in a loop over the samples, and is one term.
    in_loops = {term.site for term in in_wholes - in_parts}
    total = max((sum(map(abs, whole.values())) for whole in wholes), default=0)
    kinds = {}
    for term in {LossTerm(term.site) if term.site in in_loops else term for term in in_wholes | in_parts}:
        whole = np.array([_value(values, term) for values in wholes])
        columns = np.array([[_value(values, term) for values in row] for row in parts])
        columns[:, np.isnan(columns).all(axis=0)] = 0  # This part's is a mean over no elements.
        if np.isfinite(whole).all() and np.isfinite(columns).all():
            kinds[term] = _kind(whole, columns, np.array(shares) / sum(shares), total)
    return kinds


def _value(values: Values, term: LossTerm) -> float:
    return sum((value for each, value in values.items() if term in (each, LossTerm(each.site))), 0.0)


def _kind(whole: np.ndarray, parts: np.ndarray, shares: np.ndarray, total: float) -> str:
    def fits(factors: np.ndarray) -> bool:
        tolerance = _RELATIVE_ROUNDING * np.abs(whole).max() + _ROUNDING_OF_TOTAL * total
        return bool(np.abs(parts @ factors - whole).max() <= tolerance)

    if fits(shares):
        return ""
    if fits(np.ones(len(shares))):
        return "summed_loss"
    return "other_weights" if fits(np.linalg.lstsq(parts, whole, rcond=None)[0]) else "couples_samples"
