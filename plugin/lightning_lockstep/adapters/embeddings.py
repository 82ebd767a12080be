"""Showing the engine the lookups of embedding layers with `max_norm`, which change weights in forward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.gradients import replication
from lightning_lockstep.job.notices import Notices


def watch_embeddings(module: nn.Module, engine: Engine, patches: Patches, notices: Notices) -> None:
    """Wrap the layers that have a `max_norm`, so that a row which one rank shrinks changes on all."""

    @torch.compiler.disable
    def forward(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with engine.shrunk_rows.watching(name, engine.is_standing_in):
            return original(*args, **kwargs)

    layers = [m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm is not None]
    names = {id(p): name for name, p in replication.replicated_parameters(module).items() if not p.is_meta}
    others = {id(p) for owner in module.modules() if owner not in layers for p in owner.parameters(recurse=False)}
    for layer in layers:
        if (name := names.get(id(layer._parameters.get("weight")))) is None:
            continue
        engine.shrunk_rows.layers[name] = layer
        patches.wrap(layer, "forward", partial(forward, name))
        if id(layer.weight) in others:
            notices.once(
                ("tied table", name),
                f"'{name}' has a max_norm and is tied to another layer. Within a step, that layer sees only the rows "
                "shrunk that its own rank has looked up, so the result is not exactly one process's. To make it so, "
                "drop max_norm and call `weight.renorm_` in on_train_batch_end.",
            )
    if engine.shrunk_rows.layers:
        engine.contributors.append(engine.shrunk_rows)
