"""For drawn sizes, rank counts and resume points: weights, metrics and predictions are one process's."""

import random
from dataclasses import dataclass

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Toy, assert_all_equal, loader, trainer, weights

DRAWS_PER_RANK_COUNT = 12


@dataclass
class Draw:
    count: int
    batch_size: int
    accumulate: int
    shuffle: bool
    split_batches: bool
    transport: str
    resume_at: float

    @classmethod
    def from_seed(cls, seed):
        draw = random.Random(seed)
        sizes = draw.randint(1, 30), draw.randint(1, 4), draw.randint(1, 3)
        return cls(*sizes, draw.random() < 0.7, draw.random() < 0.3, draw.choice(TRANSPORTS), draw.random())


class Model(Toy):
    def build(self):
        self.error = torchmetrics.MeanSquaredError()

    def test_step(self, ids, index):
        self.error.update(self.predict_step(ids, index), ids.double())
        self.log_dict({"error": self.error, "loss": self.loss(ids)})

    def predict_step(self, ids, index):
        return self.head(self.hidden(ids)).squeeze(1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def outcome(draw, size, folder=None):
    """In one unbroken process, or with `folder` on `size` ranks that stop and resume."""
    strategy = {"split_batches": draw.split_batches, "transport": draw.transport} if folder else "auto"
    batch_size = draw.batch_size * (size if draw.split_batches or not folder else 1)

    def fit(path=None, **options):
        model, run = Model(), trainer(strategy, max_epochs=3, accumulate_grad_batches=draw.accumulate, **options)
        run.fit(model, loader(draw.count, batch_size, shuffle=draw.shuffle), ckpt_path=path)
        return model, run

    torch.manual_seed(0)
    if folder:
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        steps = fit(enable_checkpointing=True, callbacks=[saver])[1].global_step
    model, run = fit(folder and folder / f"step={1 + int(draw.resume_at * (steps - 1))}.ckpt")
    data = loader(draw.count, batch_size)
    return weights(model), run.test(model, data, verbose=False)[0], torch.cat(run.predict(model, data))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_n_ranks_give_one_process_s_answer(size, tmp_path):
    draws = [Draw.from_seed(100 * size + number) for number in range(DRAWS_PER_RANK_COUNT)]
    results = run_ranks(lambda: [outcome(draw, size, tmp_path / str(n)) for n, draw in enumerate(draws)], size)
    for draw, by_rank in zip(draws, zip(*results, strict=True), strict=True):
        expected_weights, metrics, predictions = outcome(draw, size)
        print(draw)
        assert_all_equal([result[0] for result in by_rank], expected_weights, 1e-9)
        assert_all_equal([result[2] for result in by_rank], predictions, 1e-9)
        assert [result[1] for result in by_rank] == [pytest.approx(metrics)] * size
