"""The models that are timed, with random data of the right shape."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_lockstep.experiments.models import MLP, LeNet, Transformer


class SmallLayers(nn.Module):
    """Many parameters of few elements, so that the cost of each tensor is all that counts."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(tensors // 2))

    def forward(self, states: Tensor) -> Tensor:
        for layer in self.layers:
            states = states.add(layer(states), alpha=1 / len(self.layers))
        return states


class NarrowBlocks(nn.Module):
    """Residual blocks with BatchNorm and next to no arithmetic, so that the fixed costs of a step show."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(blocks)
        )
        self.head = nn.Linear(16, 10)

    def forward(self, states: Tensor) -> Tensor:
        for block in self.blocks:
            states = states + block(states)
        return self.head(states)


def _wide_layers() -> nn.Module:
    first, second, third, fourth, head = (nn.Linear(*sizes) for sizes in pairwise((16, 784, 2048, 2048, 16, 10)))
    return nn.Sequential(first, second, nn.ReLU(), third, fourth, head)


def _mlp_with_unused_layer() -> nn.Module:
    network = MLP((784,), hidden=(2048, 2048))
    network.unused = nn.Linear(2048, 128)
    return network


def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten())


def three_terms(scores: Tensor, labels: Tensor) -> Tensor:
    """A cross-entropy, the root of a masked mean, and a Dice loss of the whole batch by class."""
    predicted = scores.softmax(1)
    wanted = nn.functional.one_hot(labels, scores.shape[1])
    errors = (predicted - wanted).square().sum(1)
    mask = labels % 2
    dice = (2 * (predicted * wanted).sum(0) + 1) / (predicted.sum(0) + wanted.sum(0) + 1)
    return cross_entropy(scores, labels) + ((errors * mask).sum() / mask.sum()).sqrt() - dice.mean()


@dataclass(frozen=True)
class Workload:
    network: Callable[[], nn.Module]
    batch_per_rank: int
    sample_shape: tuple[int, ...]
    classes: int = 10
    tokens: bool = False
    padded: bool = False
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy


WORKLOADS = {
    "mlp": Workload(partial(MLP, (784,), hidden=(2048, 2048)), 32, (784,)),
    "lenet": Workload(LeNet, 32, (1, 28, 28)),
    "lenet_three_terms": Workload(LeNet, 32, (1, 28, 28), loss=three_terms),
    "transformer": Workload(partial(Transformer, 8192, 64, 256, 4), 4, (64,), classes=8192, tokens=True),
    "transformer_padded": Workload(partial(Transformer, 8192, 64, 256, 4), 4, (64,), 8192, tokens=True, padded=True),
    "mlp_unused": Workload(_mlp_with_unused_layer, 32, (784,)),
    "mlp_10x": Workload(partial(MLP, (784,), hidden=(7240, 7240)), 32, (784,)),
    "tensors_200": Workload(partial(SmallLayers, 200), 32, (16,)),
    "tensors_2000": Workload(partial(SmallLayers, 2000), 32, (16,)),
    "small": Workload(partial(NarrowBlocks, 2), 16, (16,)),
    "deep": Workload(partial(NarrowBlocks, 53), 16, (16,)),
    "wide": Workload(_wide_layers, 16, (16,)),
}
MAIN_WORKLOADS = ("mlp", "lenet", "transformer")


class _Repeated(Dataset):
    """Random samples, repeated so often that no epoch ends during a race.

    There are too many to learn by heart. That would make the gradients denormal numbers, which are slow on a CPU.
    """

    def __init__(self, workload: Workload, length: int) -> None:
        shape = (2048, *workload.sample_shape)
        self._inputs = torch.randint(workload.classes, shape) if workload.tokens else torch.randn(shape)
        self._labels = torch.randint(workload.classes, shape if workload.tokens else shape[:1])
        if workload.padded:
            self._labels[torch.arange(shape[1]) > torch.randint(shape[1], (shape[0], 1))] = -100
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index %= len(self._inputs)
        return self._inputs[index], self._labels[index]


def loader(workload: Workload, ranks: int, processes: int) -> DataLoader:
    """One process that stands in for several ranks takes all their samples."""
    global_batch = workload.batch_per_rank * ranks
    return DataLoader(_Repeated(workload, 4096 * global_batch), batch_size=global_batch // processes)


def loss_of(network: Callable[[Tensor], Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(network(inputs), labels)
