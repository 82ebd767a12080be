"""Labelled images: scikit-learn's digits, and folders in the format of MNIST."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.data.idx import read_split
from lightning_lockstep.experiments.data.tensors import InMemory

Split = tuple[np.ndarray, np.ndarray]


class Images(InMemory):
    """Grey images, scaled to the training set's mean and deviation."""

    def __init__(self, train: Split, test: Split, batch_size: int, seed: int):
        mean = float(train[0].mean())
        deviation = float(train[0].std(dtype=np.float32)) or 1.0

        def tensors(images: np.ndarray, labels: np.ndarray) -> TensorDataset:
            scaled = torch.from_numpy(images.astype(np.float32)).sub_(mean).div_(deviation)
            return TensorDataset(scaled.unsqueeze(1), torch.from_numpy(labels.astype(np.int64)))

        super().__init__(tensors(*train), tensors(*test), batch_size, seed)
        self.input_shape = (1, *train[0].shape[1:])
        self.classes = int(max(train[1].max(), test[1].max())) + 1


class Digits(Images):
    """1,797 handwritten digits of 8 by 8 pixels, which come with scikit-learn."""

    # Divisible among 2 to 6 ranks, so that Lightning's `ddp` has nothing to pad.
    TRAINING_SAMPLES = 1440

    def __init__(self, batch_size: int = 64, seed: int = 0):
        from sklearn.datasets import load_digits  # slow to import, and part of an extra

        digits = load_digits()
        order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0)).numpy()
        train, test = ((digits.images[part], digits.target[part]) for part in np.split(order, [self.TRAINING_SAMPLES]))
        super().__init__(train, test, batch_size, seed)


class Idx(Images):
    """MNIST, Fashion-MNIST or any other folder with their four files, gzipped or not."""

    def __init__(self, path: str | Path | None = None, batch_size: int = 64, seed: int = 0):
        if path is None:
            raise ConfigurationError("data=idx needs the folder that holds MNIST's four files. Add data.path=DIR.")
        folder = Path(str(path)).expanduser()
        train, test = read_split(folder, "train"), read_split(folder, "t10k")
        if train[0].shape[1:] != test[0].shape[1:]:
            raise ConfigurationError(
                f"In {folder}, training images have shape {train[0].shape[1:]} and test images {test[0].shape[1:]}. "
                "Take all four files from one data set."
            )
        super().__init__(train, test, batch_size, seed)
