"""What the parts of the adapter share during one Trainer call."""

from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl

from lightning_lockstep.adapters.namespaces import Namespace
from lightning_lockstep.adapters.options import Options
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.job.notices import Notices


@dataclass(frozen=True)
class Context:
    trainer: Any  # a pl.Trainer, much of which the adapter reaches by names that Lightning does not declare
    module: pl.LightningModule
    options: Options
    agreement: Agreement
    engine: Engine
    patches: Patches
    notices: Notices
    lightning: Namespace
