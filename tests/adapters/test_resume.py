"""A run that resumes from any checkpoint ends on the weights of an unbroken one."""

import random
import subprocess
import sys

import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.adapters.test_data import TwoSources
from tests.ranks import run_ranks, try_ranks
from tests.toys import Stream, Toy, assert_all_equal, fitted, loader, notices, rank, trainer, weights


class Dropping(Toy):
    def hidden(self, ids):
        return nn.functional.dropout(super().hidden(ids), 0.3, self.training)

    def validation_step(self, ids, index):
        self.log("val", self.loss(ids) + self.global_step % 3)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}


class SavesEverywhere(Callback):
    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(self.folder / f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1])

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def resume_everywhere(folder, model, make_data, strategy=None, **options):
    """Train once, saving at every point, then resume from each. Returns the points that ended elsewhere."""

    def fit(seed, path=None, callbacks=None):
        torch.manual_seed(seed)
        random.seed(seed)
        built = model()
        validation = loader(3) if hasattr(model, "validation_step") and issubclass(model, Dropping) else None
        run = trainer(strategy, max_epochs=2, callbacks=callbacks, **options)
        run.fit(built, make_data(), validation, ckpt_path=path)
        return weights(built)

    saver = SavesEverywhere(folder)
    unbroken = fit(0, callbacks=[saver])
    assert len(saver.paths) > 4
    return [path.stem for path in saver.paths if not torch.allclose(fit(1, path), unbroken, rtol=0, atol=1e-12)]


class Augmented(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index + torch.randint(3, ()) + random.randrange(2)


class Counting(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(9))


class Stateful:
    """Knows its own place, so it must not be fast-forwarded."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 3 + rank():
            self.place += 1
            yield torch.tensor([self.place, 5 * rank()])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize(
    ("make_data", "options"),
    [
        (lambda: loader(shuffle=True), {}),
        (lambda: loader(12, shuffle=True, generator=torch.Generator().manual_seed(torch.initial_seed())), {}),
        (
            lambda: loader(19, shuffle=True),
            {"accumulate_grad_batches": 2, "val_check_interval": 3, "limit_train_batches": 4},
        ),
        (lambda: DataLoader(Augmented(), 2, shuffle=True), {"num_sanity_val_steps": 1}),
        (lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1), {}),
        (lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1, persistent_workers=True), {}),
        (lambda: DataLoader(Stream([3, 7]), 2), {}),
        (lambda: DataLoader(Counting(), 2), {"strategy": {"shard_iterables": True}}),
        (Stateful, {}),
    ],
    ids=[
        "shuffled",
        "generator",
        "mid-window",
        "augmented",
        "workers",
        "persistent",
        "streams",
        "dealt stream",
        "stateful",
    ],
)
def test_from_every_point(tmp_path, make_data, options):
    assert run_ranks(lambda: resume_everywhere(tmp_path, Dropping, make_data, **options)) == [[], []]


def test_combined_loaders_from_every_point(tmp_path):
    def make_data():
        return CombinedLoader({"a": loader(17, shuffle=True), "b": loader(3, 1, shuffle=True)}, "max_size_cycle")

    assert run_ranks(lambda: resume_everywhere(tmp_path, TwoSources, make_data)) == [[], []]


def fit(folder, strategy, data, path=None, **options):
    model = Toy()
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    run = trainer(strategy, enable_checkpointing=path is None, callbacks=[] if path else [saver], **options)
    with notices() as texts:
        run.fit(model, data, ckpt_path=path and folder / path)
    return weights(model), model.seen, texts


def test_on_another_device_count_with_split_batches(tmp_path):
    def train(path=None):
        return fit(tmp_path, {"split_batches": True}, loader(23, 5, shuffle=True), path, max_epochs=2)[0]

    unbroken = run_ranks(train, 2)[0]
    for size in (1, 3):
        assert_all_equal(run_ranks(lambda: train("step=2.ckpt"), size), unbroken)


def test_a_sampler_that_does_not_repeat_ends_the_epoch_in_the_saved_order(tmp_path):
    class Unrepeatable:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(23), 23))

        def __len__(self):
            return 23

    def train():
        return [fit(tmp_path, None, loader(23, sampler=Unrepeatable()), path) for path in (None, "step=2.ckpt")]

    unbroken, resumed = run_ranks(train)[0]
    assert resumed[1] == unbroken[1][2:]
    assert ["keeps the saved order" in text for text in resumed[2]] == [True]


def test_checkpoints_go_back_and_forth_with_ddp(tmp_path):
    def train():
        path, steps = None, []
        for epochs, strategy in enumerate(("lockstep", "ddp", "lockstep"), start=1):
            run = trainer(strategy, max_epochs=epochs)
            run.fit(Toy(), loader(8), ckpt_path=path)
            run.save_checkpoint(path := tmp_path / f"{epochs}.ckpt")
            steps.append(run.global_step)
        return steps

    assert run_ranks(train) == [[2, 4, 6]] * 2


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": None, "max_steps": 9}])
def test_a_chain_of_fits_that_max_steps_cut_short(tmp_path, limit):
    def train():
        torch.manual_seed(0)
        path = None
        for options in (*({"max_epochs": None, "max_steps": steps} for steps in (2, 3, 4, 6)), limit):
            model, run = Toy(), trainer(**options)
            run.fit(model, loader(shuffle=True), ckpt_path=path)
            run.save_checkpoint(path := tmp_path / f"{run.global_step}.ckpt")
        return weights(model), run.current_epoch

    results = run_ranks(train)
    torch.manual_seed(0)
    assert_all_equal(
        [result[0] for result in results], fitted(Toy(), loader(11, 4, shuffle=True), "auto", max_epochs=3)
    )
    assert [result[1] for result in results] == [3, 3]


def test_the_epoch_s_hooks_and_logged_values_are_those_of_an_unbroken_run(tmp_path):
    class Model(Toy):
        def build(self):
            self.mean, self.events = torchmetrics.MeanMetric(), []
            self.pearson = torchmetrics.PearsonCorrCoef()

        def training_step(self, ids, index):
            loss = self.loss(ids)
            self.mean.update(ids)
            self.pearson.update(ids.double(), ids.double().sin())
            self.log_dict({"loss": loss, "mean": self.mean, "pearson": self.pearson}, on_step=False, on_epoch=True)
            return loss

        def on_train_epoch_start(self):
            self.events.append(("start", self.current_epoch))

        def on_train_epoch_end(self):
            self.events.append(
                ("end", *(round(float(self.trainer.callback_metrics[k]), 4) for k in ("loss", "mean", "pearson")))
            )

    def events(path, callbacks=None):
        model = Model()
        with notices() as texts:
            trainer(max_epochs=2, callbacks=callbacks).fit(model, loader(), ckpt_path=path)
        return model.events, texts

    def train():
        saver = SavesEverywhere(tmp_path)
        return events(None, [saver])[0], events(saver.paths[0]), events(saver.paths[2])

    unbroken, early, late = run_ranks(train)[0]
    assert early == late == (unbroken[1:], [])


def test_a_checkpoint_is_plain_and_loads_without_this_package(tmp_path):
    run_ranks(lambda: fit(tmp_path, None, loader(shuffle=True)))
    assert [path.name for path in tmp_path.iterdir()] == ["step=2.ckpt"]
    program = (
        "import sys, torch; saved = torch.load(sys.argv[1], weights_only=True); "
        "print(list(saved['state_dict']), saved['lockstep']['format'], 'lightning_lockstep' in sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "step=2.ckpt"], capture_output=True, text=True, timeout=120
    )
    assert printed.stdout.strip() == f"{list(Toy().state_dict())} 3 False", printed.stderr


def test_a_newer_format_is_refused(tmp_path):
    run_ranks(lambda: fit(tmp_path, None, loader()))
    saved = torch.load(tmp_path / "step=2.ckpt")
    saved["lockstep"]["format"] = 4
    torch.save(saved, tmp_path / "step=2.ckpt")
    assert all(
        "has format 4" in outcome.error for outcome in try_ranks(lambda: fit(tmp_path, None, loader(), "step=2.ckpt"))
    )
