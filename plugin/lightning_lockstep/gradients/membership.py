"""Which parameters the ranks keep equal, while the user's code adds, replaces and resizes them between batches."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients import drift, replication
from lightning_lockstep.job.notices import Notices

_NAME = "comparing the models"


class Membership:
    """Keeps the list of the parameters that are replicated, and makes new ones equal on all ranks.

    `parameters` are the module's, and those that an optimizer holds outside it if they were equal on all ranks when
    first seen. Those that the module has at the start must be equal already.

    Args:
        copies: Parameters that are found later get rank 0's values.
        is_late: The step's forward has already run when they are found, as under Fabric.
    """

    def __init__(self, agreement: Agreement, notices: Notices, module: nn.Module, copies: bool, is_late: bool) -> None:
        self.parameters = replication.replicated_parameters(module)
        self._agreement = agreement
        self._notices = notices
        self._module = module
        self._copies = copies
        self._is_late = is_late
        self._shapes = self._present_shapes()
        self._held: list[list[list[int]]] | None = None
        # What the optimizers hold outside the module. Holding it here keeps Python from using those ids again.
        self._outside: dict[int, torch.Tensor] = {}

    def is_stale(self, optimizers: Sequence[Optimizer]) -> bool:
        """Whether the optimizers hold other parameters than at the last `update`, or a trainable one is resized."""
        if _held_ids(optimizers) != self._held:
            return True
        shapes = self._present_shapes()
        return shapes != self._shapes and any(
            parameter.requires_grad and now != before
            for parameter, now, before in zip(self.parameters.values(), shapes, self._shapes, strict=True)
        )

    def has_lost_any(self) -> bool:
        """All ranks call this, and learn whether every one of them has lost a parameter from its module.

        It walks the module, and so also finds a replaced parameter that no optimizer holds.
        """
        present = {*map(id, self._module.parameters()), *self._outside}
        has_lost = not present.issuperset(map(id, self.parameters.values()))
        return all(self._agreement.exchange(_NAME, has_lost))

    def update(self, optimizers: Sequence[Optimizer]) -> None:
        """All ranks call this. A resized parameter counts as a new one."""
        shapes = dict(zip(map(id, self.parameters.values()), self._shapes, strict=True))
        found = {**replication.replicated_parameters(self._module), **self._replicated_outside(optimizers)}
        is_new = {name: shapes.get(id(parameter)) != parameter.size() for name, parameter in found.items()}
        everyone = self._agreement.exchange(_NAME, is_new)
        self._held = _held_ids(optimizers)
        held = {identity for groups in self._held for group in groups for identity in group}

        self.parameters = {}
        new = {}
        for name, parameter in found.items():
            if id(parameter) in held:
                must_be_made_equal = is_new[name]
            elif all(name in theirs for theirs in everyone):
                must_be_made_equal = all(theirs[name] for theirs in everyone)
            else:
                continue  # What no optimizer holds may be made by some ranks alone, as an average is on rank 0.
            self.parameters[name] = parameter
            if must_be_made_equal:
                new[name] = parameter
        self._shapes = self._present_shapes()
        if self._is_late and self._copies:
            self._mention_unequal_forward(new)
        replication.start_equal(self._agreement, new, "Parameter", self._copies)

    def _present_shapes(self) -> list[torch.Size]:
        return list(map(torch.Tensor.size, self.parameters.values()))

    def _replicated_outside(self, optimizers: Sequence[Optimizer]) -> dict[str, torch.Tensor]:
        """All ranks call this, and get the replicated parameters that an optimizer holds outside the module.

        The ranks compare such a parameter when they first see it. If it differs then, each rank keeps its own from
        there on, as under ddp.
        """
        inside = set(map(id, self._module.parameters()))
        replicated = set(map(id, self.parameters.values()))
        outside: dict[str, torch.Tensor] = {}
        for number, optimizer in enumerate(optimizers):
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            outside |= {f"optimizers[{number}][{i}]": p for i, p in enumerate(held) if id(p) not in inside}
        unknown = {name: p for name, p in outside.items() if id(p) not in replicated and id(p) not in self._outside}
        self._outside = {id(parameter): parameter for parameter in outside.values()}

        everyone = self._agreement.exchange(_NAME, drift.describe(unknown))
        own = [name for each in everyone for name in each if any(other.get(name) != each[name] for other in everyone)]
        if own:
            self._notices.once(
                "own parameter",
                f"'{own[0]}' belongs to no module that Lockstep was given, and differs by rank. Each rank keeps and "
                "trains its own, as under ddp. To train one on all ranks, register it in the module.",
            )
        return {name: p for name, p in outside.items() if id(p) in replicated or (name in unknown and name not in own)}

    def _mention_unequal_forward(self, new: dict[str, torch.Tensor]) -> None:
        everyone = self._agreement.exchange(_NAME, drift.describe(new))
        if differing := drift.differences(everyone):
            name = next(iter(differing))
            self._notices.once(
                "late parameter",
                f"'{name}' is new, and differed by rank in its first forward. All ranks now take rank 0's, but that "
                "step is not one process's. Set up a new optimizer after such a change, or seed all ranks alike.",
            )


def _held_ids(optimizers: Sequence[Optimizer]) -> list[list[list[int]]]:
    return [[list(map(id, group["params"])) for group in optimizer.param_groups] for optimizer in optimizers]
