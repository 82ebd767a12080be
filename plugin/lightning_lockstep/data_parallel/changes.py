"""What replicas change besides their outputs. Buffers and arguments are kept, and the user is told of the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_lockstep.data.structures import tensors_in
from lightning_lockstep.data_parallel.copies import copies_on
from lightning_lockstep.data_parallel.replicate import ModuleReplica
from lightning_lockstep.data_parallel.scatter import Cut
from lightning_lockstep.job.notices import Notices

_ABSENT = object()


class ReplicaChanges:
    """Made before a replica's call, and asked after it what the call changed."""

    def __init__(self, replica: ModuleReplica, chunk: dict[str, Any]) -> None:
        self.replica = replica
        self._arguments = [(name, tensor) for name, value in chunk.items() for tensor in tensors_in(value)]
        watched = [*replica.tensors.values(), *(tensor for _, tensor in self._arguments)]
        self._versions = {id(tensor): _version(tensor) for tensor in watched}
        self._shapes = {id(tensor): tensor.shape for _, tensor in self._arguments if not tensor.is_nested}
        self._contents = [_contents(twin) for _, _, twin in replica.pairs]
        self._items = {name: _items(container) for name, container in replica.plain_containers.items()}

    def wrote(self, tensor: torch.Tensor) -> bool:
        """Whether one of the replica's own tensors was changed in place."""
        return _version(tensor) != self._versions[id(tensor)]

    def reshaped(self, argument: torch.Tensor) -> bool:
        return argument.shape != self._shapes[id(argument)]

    def set_attributes(self) -> Iterator[str]:
        """The attributes that were set or deleted."""
        for (path, _, twin), before in zip(self.replica.pairs, self._contents, strict=True):
            after = _contents(twin)
            changed = [name for name in before | after if before.get(name, _ABSENT) is not after.get(name, _ABSENT)]
            if changed:
                # The hooks of weight_norm, spectral_norm and pruning compute their attribute anew at every call.
                hooks = twin._forward_pre_hooks.values()
                derived = {getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in hooks}
                yield from (f"{path}.{name}" for name in changed if name not in derived)

    def written_tensors(self) -> Iterator[str]:
        """The parameters, and the tensors in plain attributes, that were changed in place."""
        replica = self.replica
        for path, original, _ in replica.pairs:
            for name, parameter in original._parameters.items():
                if parameter is not None and self.wrote(replica.tensors[id(parameter)]):
                    yield f"{path}.{name}"
        yield from (name for name, tensor in replica.plain_tensors.items() if self.wrote(tensor))

    def written_arguments(self, but: set[int]) -> Iterator[str]:
        return (name for name, tensor in self._arguments if self.wrote(tensor) and id(tensor) not in but)

    def filled_containers(self) -> Iterator[str]:
        """The lists and dicts, which all replicas share, that have gained tensors."""
        for name, container in self.replica.plain_containers.items():
            gained = [item for key, item in _items(container).items() if key not in self._items[name]]
            if next(tensors_in(gained), None) is not None:
                yield name


class ChangeMerger:
    """Copies the replicas' changes to buffers and arguments back, and warns of the changes that are lost."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._compared_buffers: set[str] = set()

    def merge(self, module_name: str, changes: Sequence[ReplicaChanges], cuts: Sequence[Cut]) -> None:
        kept = _keep_arguments(changes, cuts)
        for of_replica in changes:
            self._warn(module_name, of_replica, kept)
        self._keep_buffers(changes[0], [other.replica for other in changes[1:]])

    def _warn(self, module_name: str, changes: ReplicaChanges, kept: set[int]) -> None:
        once = self._notices.once
        for name in changes.set_attributes():
            once(
                ("lost", name),
                f"A replica set '{name}'. Replicas are copies that last for one call, so the value is lost. "
                "Return it from forward, or set it in the step.",
            )
        for name in changes.written_tensors():
            once(
                ("lost", name),
                f"A replica changed '{name}' in place. Where replicas share the tensor each of them changes it, and "
                "where they have copies the change is lost. Change it in the step, or make it a buffer.",
            )
        for name in changes.written_arguments(but=kept):
            once(
                ("argument", module_name, name),
                f"A replica changed the argument '{name}' of '{module_name}' in place, so after the call the step's "
                "tensor may not hold what it would on one device. Return the new value, and leave the argument alone.",
            )
        for name in changes.filled_containers():
            once(
                ("lost", name),
                f"A replica put tensors in '{name}'. Every replica puts its own chunk's there, in no fixed order. "
                "Return them from forward, and store them in the step.",
            )

    def _keep_buffers(self, first: ReplicaChanges, others: list[ModuleReplica]) -> None:
        """The first replica's values become the original's."""
        originals = {}
        values = []
        for name, owner, buffer in first.replica.buffers():
            kept = first.replica.tensors[id(buffer)]
            if name not in self._compared_buffers and not isinstance(owner, _NormBase) and first.wrote(kept):
                self._compared_buffers.add(name)  # once only, since comparing makes the host wait for a GPU
                if not all(torch.equal(kept, other.tensors[id(buffer)].to(kept.device)) for other in others):
                    self._notices.once(
                        ("lost", name),
                        f"The replicas wrote different values to the buffer '{name}'. The first replica's is kept "
                        "and the others are lost. Update it in the step to count the whole batch.",
                    )
            # BatchNorm's kernel leaves `_version` alone, so in training every buffer is copied back.
            if kept is not buffer and (owner.training or first.wrote(kept)):
                values.append(kept.detach())
                originals[id(values[-1])] = buffer
        for key, value in copies_on(first.replica.root, values):
            originals[key].data.copy_(value)


def _keep_arguments(changes: Sequence[ReplicaChanges], cuts: Sequence[Cut]) -> set[int]:
    """Copy the replicas' in-place edits of their pieces back to the step's tensors. Returns those pieces' ids."""
    kept: set[int] = set()
    for tensor, dim, pieces in cuts:
        pairs = list(zip(changes, pieces, strict=True))
        if any(own.wrote(piece) for own, piece in pairs) and not any(own.reshaped(piece) for own, piece in pairs):
            tensor.copy_(torch.cat([piece.to(tensor.device) for piece in pieces], dim))
            kept.update(map(id, pieces))
    return kept


def _contents(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), **module._parameters, **module._buffers, **module._modules}


def _items(container: list | dict) -> dict[int, Any]:
    return {id(item): item for item in (container.values() if isinstance(container, dict) else container)}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
