"""Plain networks, and the LightningModule that trains them. Every network calls its last layer `head`."""

from lightning_lockstep.experiments.models.images import MLP, LeNet, ResNet
from lightning_lockstep.experiments.models.task import Classifier
from lightning_lockstep.experiments.models.text import Transformer

__all__ = ["MLP", "Classifier", "LeNet", "ResNet", "Transformer"]
