import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from tests.toys import Toy, assert_all_equal, fitted, loader, plain

CELL = """
import torch

@torch.compile(backend="eager")
def decorated(x):
    return x + torch.compiler.is_compiling() + not_compiled(x)

@torch.compiler.disable
def not_compiled(x):
    return x + 10 * torch.compiler.is_compiling()
"""


def test_a_rank_compiles_the_same_things_with_the_same_settings(in_rank):
    class Tells(nn.Linear):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    exec(CELL, cell := {"__name__": "__main__"})
    wrapped = torch.compile(Tells(1, 1), backend="eager", fullgraph=True, dynamic=True)
    wrapped.register_forward_hook(lambda module, inputs, output: output + 2)
    in_place = weight_norm(Tells(1, 1))
    in_place.compile(backend="eager")
    calls = [wrapped, in_place, cell["decorated"], torch.compile(torch.cos, backend="eager")]
    with_inductor = torch.compile(nn.Linear(1, 1), options={"epilogue_fusion": False})

    def look():
        backend = with_inductor.dynamo_ctx.compiler_config
        settings = wrapped.dynamo_ctx.fullgraph, wrapped.dynamo_ctx._dynamic, torch._dynamo.config.recompile_limit
        return [call(torch.zeros(())).item() for call in calls], settings, backend["epilogue_fusion"]

    with torch._dynamo.config.patch(recompile_limit=13):
        assert in_rank(look) == ([3, 1, 1, 1], (True, True, 13), False)


def test_a_compiled_lightning_module_trains_as_one_process_and_goes_on():
    class Model(Toy):
        def training_step(self, ids, index):
            is_missed = index > 0 and not torch.compiler.is_compiling()  # The first step shows the loss's form.
            return self.loss(ids) + is_missed * self.head.bias.sum()

    model, expected = torch.compile(Model(), backend="eager"), Toy()
    for _ in range(2):
        assert_all_equal([fitted(model, loader(8), "lockstep", devices=2)], plain(expected, loader(8, 4)))
