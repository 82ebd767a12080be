"""Keeping Lightning's advertisements and repeated lines out of a job's output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_CHATTER = (
    *("💡 Tip", "Using default `ModelCheckpoint`. Consider installing"),
    *("GPU available", "TPU available", "HPU available", "Loading `train_dataloader`", "`Trainer.fit` stopped"),
)
_NEEDLESS_WARNINGS = (".*does not have many workers", ".*LeafSpec", "GPU available but not used")
# Lightning's packages share one `rank_zero_info`, which logs under the name of whichever was imported last.
_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide advice that does not apply here, and lines that a sweep would repeat for every job."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(_CHATTER)

    loggers = [logging.getLogger(f"{package}.utilities.rank_zero") for package in _PACKAGES]
    for logger in loggers:
        logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            for message in _NEEDLESS_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_news)
