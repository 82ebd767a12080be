"""Libraries of data. They decide which rank reads what, so one process is given the batches that the ranks got."""

from functools import partial

import litdata
import pytest
import torch
import webdataset
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, loader, notices, rank, stands_in, trainer, weights

SAMPLES = 23


class Model(Toy):
    def __init__(self, make_loader=None):
        super().__init__()
        self.make_loader, self.steps = make_loader, []

    def train_dataloader(self):
        return self.make_loader(shuffle=True, epoch=self.current_epoch)

    def val_dataloader(self):
        return self.make_loader(shuffle=False, epoch=0)

    predict_dataloader = val_dataloader

    def training_step(self, ids):
        self.steps.append([] if stands_in(self) else ids.tolist())
        return self.loss(ids)

    def validation_step(self, ids):
        self.log("val_loss", self.loss(ids))

    def predict_step(self, ids):
        return torch.stack([ids, self.errors(ids)], 1)


def write_tars(folder):
    with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=5, verbose=0) as writer:
        for number in range(SAMPLES):
            writer.write({"__key__": str(number), "cls": number})


def from_tars(folder, workers, shuffle, epoch):
    tars = webdataset.WebDataset(f"{folder}/{{0..4}}.tar", nodesplitter=webdataset.split_by_node, shardshuffle=False)
    tars = tars.shuffle(4, initial=4, seed=epoch) if shuffle else tars
    return webdataset.WebLoader(tars.decode().map(lambda sample: sample["cls"]), batch_size=2, num_workers=workers)


def write_chunks(folder):
    cache = litdata.streaming.Cache(str(folder), chunk_size=4)
    for number in range(SAMPLES):
        cache[number] = number
    cache.done()
    cache.merge()


def from_chunks(folder, workers, shuffle, epoch):
    chunks = litdata.StreamingDataset(str(folder), shuffle=shuffle, drop_last=False)
    return litdata.StreamingDataLoader(chunks, batch_size=2, num_workers=workers)


def stateful_with_a_sampler(folder, workers, shuffle, epoch):
    return StatefulDataLoader(torch.arange(SAMPLES), batch_size=2, shuffle=shuffle, num_workers=workers)


class Uneven(IterableDataset):
    def __iter__(self):
        worker, ids = torch.utils.data.get_worker_info(), torch.arange(SAMPLES).split(14)[rank()]
        return iter(ids[worker.id :: worker.num_workers] if worker else ids)


def stateful_with_a_stream(folder, workers, shuffle, epoch):
    return StatefulDataLoader(Uneven(), batch_size=2, num_workers=workers)


def job(make_loader, folder, checkpoint=None, **options):
    torch.manual_seed(0)
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    saves = {} if checkpoint else {"enable_checkpointing": True, "callbacks": [saving]}
    model, fit = Model(make_loader), trainer(max_epochs=3, **saves, **options)
    with notices() as told:
        fit.fit(model, ckpt_path=checkpoint)
        metric, predictions = fit.callback_metrics["val_loss"], torch.cat(fit.predict(model))
    return {"weights": weights(model), "metric": metric, "predictions": predictions, "steps": model.steps, "told": told}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("write", "read"),
    [
        pytest.param(write_tars, from_tars, id="webdataset"),
        pytest.param(write_chunks, from_chunks, id="litdata"),
        pytest.param(None, stateful_with_a_sampler, id="torchdata-sampler"),
        pytest.param(None, stateful_with_a_stream, id="torchdata-stream"),
    ],
)
def test_two_ranks_match_one_process_and_resume_in_mid_epoch(tmp_path, write, read, workers):
    (data := tmp_path / "data").mkdir()
    if write:
        write(data)
    work = partial(
        job, partial(read, data, workers), tmp_path, reload_dataloaders_every_n_epochs=int(read is from_tars)
    )
    first, second = unbroken = run_ranks(work)
    batches = [torch.tensor(a + b) for a, b in zip(first["steps"], second["steps"], strict=True)]
    for epoch in torch.cat(batches).view(3, -1):
        assert sorted(epoch.tolist()) == list(range(SAMPLES))

    model, alone = Model(), trainer("auto")
    alone.fit(model, DataLoader(batches, batch_size=None), loader(SAMPLES, 4))
    metric, predictions = alone.callback_metrics["val_loss"], torch.cat(alone.predict(model, loader(SAMPLES, 4)))
    assert_all_equal([each["weights"] for each in unbroken], weights(model))
    for each in unbroken:
        assert each["told"] == []
        torch.testing.assert_close(each["metric"], metric)
        torch.testing.assert_close(each["predictions"][each["predictions"][:, 0].argsort()], predictions)

    step = len(batches) // 3 + 3  # in the second epoch
    resumed = run_ranks(partial(work, tmp_path / f"step={step}.ckpt"))
    assert [each["steps"] for each in resumed] == [each["steps"][step:] for each in unbroken]
    assert_all_equal([each["weights"] for each in resumed], first["weights"], tolerance=0)
