"""The built-in data sets, as LightningDataModules."""

from lightning_lockstep.experiments.data.images import Digits, Idx
from lightning_lockstep.experiments.data.text import Text

__all__ = ["Digits", "Idx", "Text"]
