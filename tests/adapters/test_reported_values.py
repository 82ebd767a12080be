"""Logged values and MeanMetrics that are no means over samples, in training and in evaluation."""

from functools import partial

import pytest
import torch
from torchmetrics import MeanMetric, MetricCollection

from tests.entropies import Classifier
from tests.ranks import run_ranks
from tests.toys import loader, notices, trainer


class Reporting(Classifier):
    """With `most_rows`, it runs out of memory on a larger batch."""

    def __init__(self, most_rows=None):
        super().__init__("three divisors")
        self.most_rows = most_rows
        self.plain, self.weighted, self.of_rows = (MeanMetric().set_dtype(torch.float64) for _ in range(3))
        self.elsewhere = {"loss": MeanMetric().set_dtype(torch.float64)}

    def report(self, ids, stage):
        if self.most_rows and len(ids) > self.most_rows:
            raise torch.OutOfMemoryError
        loss, errors = self.by_token(ids), self.errors(ids)
        log = partial(self.log, on_step=stage == "train", on_epoch=True, batch_size=len(ids))
        log(f"{stage} loss", loss)
        log(f"{stage} perplexity", loss.detach().exp())
        log(f"{stage} number", loss.item())
        log(f"{stage} sum", errors.sum())
        log(f"{stage} largest", errors.max())
        log(f"{stage} sum of means", errors.mean(), reduce_fx="sum")
        log(f"{stage} sum by hand", errors.mean() * len(ids), reduce_fx="sum")
        log(f"{stage} largest mean", errors.mean(), reduce_fx="max")
        if stage != "val":
            self.plain(loss)
            self.weighted.update(loss.item(), len(ids))
            self.of_rows.update(errors)
            self.elsewhere["loss"].update(loss)
            log(f"{stage} plain", self.plain)
            self.log_dict(
                {f"{stage} weighted": self.weighted, f"{stage} rows": self.of_rows}, on_step=False, on_epoch=True
            )
        return loss

    def training_step(self, ids, index):
        return self.report(ids, "train")

    def validation_step(self, ids, index):
        self.report(ids, "val")

    def test_step(self, ids, index):
        self.report(ids, "test")


def reported(strategy, batch_size, **options):
    model, data = Reporting(**options), loader(17, batch_size)
    with notices() as told:
        (fit := trainer(strategy)).fit(model, data, data)
        values = {name: float(value) for name, value in fit.callback_metrics.items()}
        values |= trainer(strategy).test(model, loader(14, batch_size), verbose=False)[0]
    values["elsewhere"] = float(model.elsewhere["loss"].compute())
    return values, [text for text in told if "A term" in text]


@pytest.mark.parametrize(
    ("ranks", "strategy", "options"),
    [(3, None, {}), (2, {"last_batch": "pad"}, {}), (2, {"on_oom": "split"}, {"most_rows": 2})],
    ids=["with ranks that sit out", "padded", "split"],
)
def test_they_are_one_process_s(ranks, strategy, options):
    expected, _ = reported("auto", 6)
    for values, told in run_ranks(partial(reported, strategy, 6 // ranks, **options), ranks):
        if strategy == {"last_batch": "pad"}:  # What the step adds up by itself has the repeats in it.
            values |= {name: value for name, value in expected.items() if "by hand" in name}
        assert values == pytest.approx(expected, rel=1e-6)
        assert told == []


def test_a_validation_loss_that_relates_samples_is_named_once():
    class Relating(Classifier):
        def validation_step(self, ids, index):
            self.log("spread", torch.pdist(self.hidden(ids)).mean())

    def work():
        with notices() as told:
            trainer().validate(Relating(None), loader(12), verbose=False)
        return told

    (notice,), _ = run_ranks(work)
    assert "logged as 'spread', at " in notice and "gather" in notice


def test_mean_metrics_that_share_a_line_or_a_collection_stay_apart():
    class ByTask(Classifier):
        def build(self):
            super().build()
            self.by_task = torch.nn.ModuleList(MeanMetric() for _ in range(2))
            self.alike = MetricCollection({"first": MeanMetric(), "second": MeanMetric()})

        def validation_step(self, ids, index):
            for task, metric in enumerate(self.by_task):
                if (is_its := ids // 2 % 2 == task).any():
                    metric.update(self.errors(ids)[is_its].mean())
                self.log(f"task {task}", metric)
            self.alike.update(self.by_token(ids))
            self.log_dict(self.alike)

    def validate(strategy, batch_size):
        return trainer(strategy).validate(ByTask(None), loader(12, batch_size), verbose=False)[0]

    assert run_ranks(partial(validate, None, 2)) == [pytest.approx(validate("auto", 4), rel=1e-6)] * 2
