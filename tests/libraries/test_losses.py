"""The libraries' own losses, in modules that were written for one device, against one process at the joint batch."""

import multiprocessing
from collections import defaultdict
from functools import partial

import kornia.losses as kornia
import lightning as L
import monai.losses as monai
import pytest
import torch

from tests.libraries.losses.detection import Yolos, photos
from tests.libraries.losses.graphs import NodeClassifier, NodeRegressor, graphs, partly_unlabelled_graphs
from tests.libraries.losses.language import Llama, Mixtral, texts
from tests.libraries.losses.segmentation import (
    UNLABELLED,
    KorniaSegmenter,
    MonaiSegmenter,
    partly_labelled_scans,
    scans,
)
from tests.ranks import run_ranks
from tests.toys import notices, trainer, weights

# The libraries take far longer to import than a test takes to run, so the ranks' fork server imports them once.
multiprocessing.set_forkserver_preload(["lightning_lockstep", __name__, "tests.preload"])

JOINT_BATCH = 6
VALIDATION_SAMPLES = 11
TOLERANCE = 1e-5  # The models compute in float32.

monai_dice = partial(MonaiSegmenter, monai.DiceLoss, softmax=True)
monai_focal = partial(MonaiSegmenter, monai.FocalLoss, use_softmax=True)
kornia_dice = partial(KorniaSegmenter, kornia.DiceLoss)
kornia_focal = partial(KorniaSegmenter, kornia.FocalLoss, alpha=0.25)

CASES = {
    "llama": (Llama, texts),
    "mixtral": (Mixtral, texts),
    "yolos": (Yolos, photos),
    "monai_dice_per_sample": (monai_dice, scans),
    "monai_dice_per_batch": (partial(monai_dice, batch=True), scans),
    "monai_focal_mean": (monai_focal, scans),
    "monai_focal_mean_of_labelled": (partial(monai_focal, ignore_index=UNLABELLED), partly_labelled_scans),
    "monai_focal_sum": (partial(monai_focal, reduction="sum", learning_rate=0.02), scans),
    "kornia_dice_per_sample": (partial(kornia_dice, average="macro"), scans),
    "kornia_focal_mean": (partial(kornia_focal, reduction="mean"), scans),
    "kornia_focal_sum": (partial(kornia_focal, reduction="sum", learning_rate=1e-3), scans),
    "nodes_cross_entropy": (NodeClassifier, graphs),
    "nodes_mse": (NodeRegressor, graphs),
    "nodes_mse_with_an_unlabelled_rank": (NodeRegressor, partly_unlabelled_graphs),
}


class History(L.Callback):
    """Keeps each value that was logged, for every step and every epoch."""

    def __init__(self):
        self.values = defaultdict(list)

    def on_train_batch_end(self, trainer, *_):
        for name, value in trainer.callback_metrics.items():
            if name.endswith("_step"):
                self.values[name].append(value.item())

    def on_train_epoch_end(self, trainer, _):
        for name, value in trainer.callback_metrics.items():
            if name.endswith("_epoch") or name.startswith("val_"):
                self.values[name].append(value.item())


def fit(case, samples, batch_size, strategy=None):
    """Returns the final weights and the logged values by name, and Lockstep's warnings."""
    make_module, make_loader = CASES[case]
    torch.manual_seed(0)
    module = make_module()
    loaders = make_loader(samples, batch_size), make_loader(VALIDATION_SAMPLES, batch_size)
    history = History()
    with notices() as told:
        trainer(strategy, max_epochs=2, callbacks=[history]).fit(module, *loaders)
    logged = {name: torch.tensor(values) for name, values in history.values.items()}
    return {"weights": weights(module), **logged}, told


def differences(result, expected):
    """The largest error of each quantity that is wrong, so that one failure shows them all."""
    assert {name: len(values) for name, values in result.items()} == {
        name: len(values) for name, values in expected.items()
    }
    return [
        f"{name} by {(result[name] - values).abs().max():.1e}"
        for name, values in expected.items()
        if not torch.allclose(result[name], values, rtol=TOLERANCE, atol=TOLERANCE)
    ]


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("ranks", "samples"),
    [pytest.param(2, 11, id="two_ranks_ending_on_5_samples"), pytest.param(3, 14, id="three_ranks_ending_on_2")],
)
@pytest.mark.parametrize("case", CASES)
def test_an_unchanged_module_trains_and_logs_as_in_one_process(case, ranks, samples):
    expected, _ = fit(case, samples, JOINT_BATCH, "auto")
    assert {"train_loss_step", "train_loss_epoch", "val_loss"} <= expected.keys()

    for result, told in run_ranks(partial(fit, case, samples, JOINT_BATCH // ranks), ranks):
        wrong = differences(result, expected)
        assert not wrong, f"These differ from one process's: {', '.join(wrong)}. Lockstep's warnings: {told}"
        assert told == []
