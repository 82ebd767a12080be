"""Segmentation with MONAI's and Kornia's losses, of objects that range from absent to most of the image."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.libraries.losses import Module

CLASSES = 3
UNLABELLED = 255
OBJECT_WIDTHS = [0, 1, 1, 7, 2, 6, 7, 5, 0, 1, 3, 1, 6, 2]


class KorniaSegmenter(Module):
    def __init__(self, criterion, learning_rate=0.1, **options):
        super().__init__()
        self.learning_rate = learning_rate
        self.network = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, CLASSES, 1))
        self.criterion = criterion(**options)

    def losses(self, batch):
        return {"loss": self.criterion(self.network(batch["image"]), batch["label"])}


class MonaiSegmenter(KorniaSegmenter):
    def __init__(self, criterion, **options):
        super().__init__(criterion, to_onehot_y=True, **options)

    def losses(self, batch):
        """MONAI's labels have a dimension for channels."""
        return {"loss": self.criterion(self.network(batch["image"]), batch["label"].unsqueeze(1))}


def scan(width):
    label = torch.zeros(8, 8, dtype=torch.long)
    label[:width, :width] = torch.randint(1, CLASSES, (width, width))
    return {"image": label + 0.5 * torch.randn(1, 8, 8), "label": label}


def scans(count, batch_size):
    return DataLoader([scan(width) for width in OBJECT_WIDTHS[:count]], batch_size=batch_size)


def partly_labelled_scans(count, batch_size):
    samples = [scan(width) for width in OBJECT_WIDTHS[:count]]
    for sample, width in zip(samples, OBJECT_WIDTHS, strict=False):
        sample["label"][width + 1 :] = UNLABELLED
    return DataLoader(samples, batch_size=batch_size)
