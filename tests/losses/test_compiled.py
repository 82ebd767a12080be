"""A loss is followed through compiled code, in one graph."""

import numpy as np
import pytest
import torch

from tests.losses.forms import EXACT, RELATING, masked
from tests.losses.in_turn import Network, as_step, compare

COUNTS = [[4, 4], [4, 4], [4, 4]]


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()


def compiled(function, graphs, **options):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, **options)


@pytest.mark.parametrize(
    "form", ["masked where a rank has nothing", "several divisors", "a sum by the length", "in place"]
)
def test_a_compiled_step_is_exact_with_no_graph_break(form):
    step, graphs = as_step(EXACT[form]), []
    outcome = compare(compiled(step, graphs, fullgraph=True), COUNTS, oracle=step)
    assert outcome.is_exact and not outcome.notices and len(graphs) == 1, outcome


def test_a_compiled_network_is_compiled_as_it_is_without_a_recorder():
    graphs = []

    def make_network():
        network = Network()
        network.layers = compiled(network.layers, graphs, fullgraph=True)
        return network

    outcome = compare(as_step(EXACT["a root"]), COUNTS, make_network=make_network)
    assert outcome.is_exact and not outcome.notices, outcome
    assert len(graphs) == 3  # one for each rank, and one process's


def test_a_compiled_term_that_relates_samples_is_named():
    step = as_step(RELATING["centred"])
    (notice,) = compare(compiled(step, [], fullgraph=True), COUNTS, oracle=step).notices
    assert "relates samples" in notice


def test_numpy_in_a_compiled_step_keeps_its_meaning():
    step = as_step(lambda m, s, b: masked(s, b) * torch.as_tensor(2 - np.array([1.0, 4.0]) / 8).sum())
    assert compare(compiled(step, []), COUNTS, oracle=step).is_exact


def test_an_operator_that_needs_the_compiler_has_it_in_the_first_step_too():
    def loss(m, s, b):
        return masked(torch.cond(m.gains[0] > 0, lambda s: s * m.gains[1], lambda s: 2 * s, (s,)), b)

    assert compare(as_step(loss), [[4, 4]]).is_exact
