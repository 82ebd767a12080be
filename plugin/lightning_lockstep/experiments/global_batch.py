"""The config's `batch_size` counts the samples of all replicas together.

This works out the DataModule's own argument from it, and checks that the loaders then make such a batch.
"""

from fractions import Fraction
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from typing_extensions import override

from lightning_lockstep import DataParallelStrategy, LockstepStrategy
from lightning_lockstep.data.shard import length_of
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.build import takes_batch_size
from lightning_lockstep.experiments.job import Job
from lightning_lockstep.experiments.measure import from_all_ranks


def batch_size_for_data(job: Job) -> int:
    """The DataModule's argument. Unless the strategy splits batches, each loader must make a rank's part."""
    batch_size = job.config["batch_size"]
    if not _splits_batches(job):
        if batch_size % job.replicas:
            raise ConfigurationError(
                f"strategy={job.names['strategy']} gives each rank an equal batch, and batch_size={batch_size} is not "
                f"a multiple of replicas={job.replicas}. Change either, or use strategy=ddp."
            )
        batch_size //= job.replicas
    return batch_size * _world_size(job) if job.config.get("data_divides_batch") else batch_size


class BatchCheck(Callback):
    """Refuses a job whose loaders make another global batch than the one that was asked for.

    It goes by the sizes that the loaders state, since a batch's first dimension need not be its samples.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        # A DataModule with a batch size of its own may keep it, unless the user has asked for another.
        self.applies = takes_batch_size(job) or "batch_size" in job.written
        self._is_checked = not self.applies

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """All ranks call this, and all or none of them raise."""
        if self._is_checked:
            return
        combined: Any = trainer.fit_loop._combined_loader
        by_rank = from_all_ranks(trainer, _own_parts(trainer, combined))
        if any(None in parts for parts in by_rank):
            return
        self._is_checked = True
        asked = self.job.config["batch_size"]
        sizes = [int(sum(parts)) for parts in zip(*by_rank, strict=True)]
        if asked in (*sizes, sum(sizes)):  # Several loaders may each make such a batch, or make one together.
            return
        # A smaller batch is fine if it holds the whole data set.
        samples = length_of(getattr(combined.flattened[0], "dataset", None)) if asked > sizes[0] else None
        if not all(from_all_ranks(trainer, samples is not None and samples <= sizes[0])):
            raise self._refusal(sizes[0])

    def notes_after_fit(self, largest_batch: int | None) -> list[str]:
        """Check a loader that states no size by its largest batch.

        It raises if that is off by a factor of the number of replicas. Any other gap only gets a note.
        """
        asked = self.job.config["batch_size"]
        if self._is_checked or largest_batch is None or largest_batch == asked:
            return []
        replicas = self.job.replicas
        if largest_batch == asked * replicas or _is_divided_twice(asked, replicas, largest_batch):
            raise self._refusal(largest_batch)
        return [f"The loader states no batch size, and its largest batch had {largest_batch} rows, not {asked}."]

    def _refusal(self, found: int) -> ConfigurationError:
        job = self.job
        asked = job.config["batch_size"]
        ranks = _world_size(job)
        if not takes_batch_size(job):
            fix = "Give it a batch_size argument, or leave batch_size out."
        elif _is_divided_twice(asked, ranks, found) and not job.config.get("data_divides_batch"):
            fix = "If it divides its batch_size by the world size, add data_divides_batch=true."
        elif found == asked * ranks and job.config.get("data_divides_batch"):
            fix = "If it does not divide its batch_size by the world size, leave data_divides_batch out."
        elif found == asked * ranks and _splits_batches(job):
            fix = "If each rank reads its own stream or has its own sampler, add strategy.split_batches=false."
        else:
            fix = "Have it give its batch_size to the training DataLoader unchanged."
        return ConfigurationError(
            f"data={job.names['data']} makes a global batch of {found} under strategy={job.names['strategy']}, and "
            f"batch_size={asked} was asked for. {fix}"
        )


def _is_divided_twice(asked: int, ranks: int, found: int) -> bool:
    """Whether `found` is what remains of `asked` if the global batch, or each rank's part, is divided once more."""
    return ranks > 1 and found in (asked // ranks, asked // ranks // ranks * ranks)


def _own_parts(trainer: Trainer, combined: Any) -> list[Fraction | None]:
    """This rank's part of each training loader's global batch, or None if the loader does not state its size."""
    strategy = trainer.strategy
    splits = isinstance(strategy, LockstepStrategy) and strategy.options.split_batches
    parts: list[Fraction | None] = []
    for index, loader in enumerate(combined.flattened):
        loader = getattr(loader, "_unsharded", loader)
        size = getattr(loader, "batch_size", None) or getattr(
            getattr(loader, "batch_sampler", None), "batch_size", None
        )
        is_split = splits and combined.readers[index].rule.kind == "split"
        parts.append(Fraction(size, trainer.world_size if is_split else 1) if isinstance(size, int) else None)
    return parts


def _splits_batches(job: Job) -> bool:
    target = job.target("strategy")
    has_a_loader_for_each_rank = isinstance(target, type) and issubclass(target, DDPStrategy)
    return job.config["strategy"].get("split_batches", not has_a_loader_for_each_rank)


def _world_size(job: Job) -> int:
    target = job.target("strategy")
    return 1 if isinstance(target, type) and issubclass(target, DataParallelStrategy) else job.replicas
