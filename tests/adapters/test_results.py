"""Logged values, metrics and predictions are one process's."""

import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch.utils.data import DistributedSampler
from torchmetrics import classification

from tests.ranks import run_ranks, try_ranks
from tests.toys import TRANSPORTS, Toy, loader, rank, trainer, transports_in_turn


class Recorder(Logger):
    name = version = "recorder"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        pass


class Logs(Toy):
    def build(self):
        self.f1 = classification.BinaryF1Score()
        self.area = classification.BinaryAUROC()
        self.pearson = torchmetrics.PearsonCorrCoef()
        self.order = torchmetrics.CatMetric()
        self.several = torchmetrics.MetricCollection([classification.BinaryPrecision(), classification.BinaryRecall()])

    def scores(self, ids):
        return (ids * 7 % 10 / 10).double(), (ids % 3 == 0).long()

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("samples", float(len(ids)), reduce_fx="sum", on_epoch=True)
        self.f1(*self.scores(ids))
        self.log("f1", self.f1, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, ids, index, dataloader_idx=0):
        self.log("val", self.loss(ids), on_step=True, on_epoch=True, sync_dist=True)
        self.log_dict({"largest": ids.max().float()}, reduce_fx="max")
        self.log("least", ids.min().float(), reduce_fx="min", sync_dist=True)
        if dataloader_idx == 0:
            for metric in (self.area, self.several):
                metric.update(*self.scores(ids))
            self.pearson.update(self.scores(ids)[0], ids.double())
            self.order.update(ids)
            self.log("area", self.area)
            if len(self.trainer.val_dataloaders[0].dataset) > 2:  # torchmetrics gives NaN if no rank has two samples
                self.log("pearson", self.pearson)
            self.log_dict(self.several)

    def on_validation_epoch_end(self):
        order = self.order.compute().double().flatten()
        self.log("order", (order * torch.arange(len(order))).sum())
        self.order.reset()


@pytest.mark.parametrize(("count", "transport"), transports_in_turn([2, 7, 11]))
def test_every_logged_row_is_one_process_s(transport, count):
    def fit(strategy, size):
        recorder = Recorder()
        run = trainer(
            strategy, max_epochs=2, logger=recorder, log_every_n_steps=1, num_sanity_val_steps=1, val_check_interval=0.5
        )
        run.fit(Logs(), loader(count + 6, size), [loader(count, size), loader(5, size)])
        return recorder.rows, {name: float(value) for name, value in run.callback_metrics.items()}

    rows, final = fit("auto", 6)
    for their_rows, their_final in run_ranks(lambda: fit({"transport": transport}, 2), 3):
        assert their_final == pytest.approx(final, abs=1e-6)
        assert their_rows == [pytest.approx(row, abs=1e-6) for row in rows]


def test_names_are_matched_whatever_each_rank_logged_and_in_whatever_order():
    class Model(Toy):
        def validation_step(self, ids, index):
            for name, value in [("cat", 1.0), ("dog", 100.0)][:: 1 - 2 * self.global_rank]:
                self.log(name, value, sync_dist=True)
            self.log(f"only {self.global_rank}", float(self.global_rank), sync_dist=True)
            self.log("own", float(self.global_rank), rank_zero_only=True)

        def on_validation_epoch_end(self):
            self.log("already summed", 10.0, reduce_fx="sum")
            self.log("to sum", 10.0, reduce_fx="sum", sync_dist=True)
            self.log("to average", float(self.global_rank))
            assert self.trainer.callback_metrics["to average"] == self.global_rank
            if self.global_rank == 1:  # reading never communicates
                assert self.trainer.callback_metrics["only 0"] == 0

    results = run_ranks(lambda: trainer().validate(Model(), loader(8), verbose=False))
    common = {"cat": 1, "dog": 100, "only 0": 0, "only 1": 1, "already summed": 10, "to sum": 20, "to average": 0.5}
    assert results == [[{**common, "own": 0}], [{**common, "own": 1}]]


def test_merging_takes_no_more_exchanges_for_more_keys():
    def exchanges(keys):
        class Model(Toy):
            def on_fit_start(self):
                link = self.trainer.strategy._peers.agreement._link
                link.all_gather = lambda *args: self.seen.append(0) or type(link).all_gather(link, *args)

            def training_step(self, ids, index):
                self.log_dict({str(key): 1.0 for key in range(keys)}, on_step=True, on_epoch=True, sync_dist=True)
                return self.loss(ids)

        model = Model()
        trainer().fit(model, loader())
        return len(model.seen)

    few, many = run_ranks(lambda: (exchanges(1), exchanges(40)))[0]
    assert few == many


def test_one_name_with_two_reductions_is_refused():
    class Model(Toy):
        def validation_step(self, ids, index):
            self.log("value", 1.0, reduce_fx=("sum", "max")[self.global_rank])

    for outcome in try_ranks(lambda: trainer().validate(Model(), loader())):
        assert "self.log('value', ...) has other arguments on rank 1" in outcome.error


def test_a_rank_may_log_a_name_later_than_the_others_with_a_built_in_reduction():
    class Model(Toy):
        def training_step(self, ids, index):
            if index >= self.global_rank:
                self.log("samples", float(len(ids)), reduce_fx=sum, on_epoch=True)
            return self.loss(ids)

    def fit():
        run = trainer()
        run.fit(Model(), loader(8))
        return run.callback_metrics["samples_epoch"].item()

    assert run_ranks(fit) == [6, 6]


def test_a_mean_without_a_batch_size_counts_by_samples_also_in_a_time_major_batch():
    class Model(Toy):
        def on_after_batch_transfer(self, ids, index):
            return ids.expand(3, -1)

        def validation_step(self, batch, index):
            self.log("val", batch.double().mean())

    def validate(strategy, size):
        return trainer(strategy).validate(Model(), loader(11, size), verbose=False)[0]["val"]

    assert run_ranks(lambda: validate(None, 3)) == [pytest.approx(validate("auto", 6))] * 2


def test_a_name_may_be_logged_several_times_in_a_step_and_as_often_as_each_rank_likes():
    class Model(Toy):
        def validation_step(self, ids, index):
            for sample in ids.double():
                self.log("each", sample, batch_size=1)
                self.log("total", sample, reduce_fx="sum")

    assert (
        run_ranks(lambda: trainer().validate(Model(), loader(11, 3), verbose=False)) == [[{"each": 5, "total": 55}]] * 2
    )


def test_a_value_reads_as_the_rank_s_own_until_the_next_exchange():
    class Model(Toy):
        def read(self, name):
            self.seen.append(self.trainer.callback_metrics[name].item())

        def training_step(self, ids, index):
            self.log("early", ids.double().mean())
            self.read("early")
            return self.loss(ids)

        def on_before_backward(self, loss):
            self.read("early")

        def on_train_batch_end(self, outputs, ids, index):
            self.log("late", ids.double().max(), reduce_fx="max")
            self.read("late")

    def fit():
        run = trainer()
        run.fit(model := Model(), loader(4))
        return model.seen, run.callback_metrics["late"].item()

    assert run_ranks(fit) == [([0.5, 1.5, 1], 3), ([2.5, 1.5, 3], 3)]


def test_callbacks_and_schedulers_decide_as_one_process(tmp_path):
    class Model(Toy):
        def validation_step(self, ids, index):
            table = torch.tensor([[3.0, 3.0], [3.5, 0.5], [1.0, 4.0], [2.9, 2.9], [0.0, 0.0]])
            self.log("val", table[self.current_epoch][ids].mean())

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}

    class LogsLate(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            module.log("late", (batch * 7 % 5).float().mean())

    def fit(strategy, size):
        best = ModelCheckpoint(tmp_path / f"{size}a", monitor="val")
        late = ModelCheckpoint(tmp_path / f"{size}b", monitor="late", every_n_train_steps=1)
        callbacks = [LogsLate(), best, late, EarlyStopping("val", patience=2)]
        run = trainer(strategy, max_epochs=5, enable_checkpointing=True, callbacks=callbacks)
        run.fit(Model(), loader(6, size), loader(2, size))
        scores = [float(callback.best_model_score) for callback in (best, late)]
        return (
            run.current_epoch,
            best.best_model_path.rpartition("/")[2],
            scores,
            run.optimizers[0].param_groups[0]["lr"],
        )

    assert run_ranks(lambda: fit(None, 1)) == [fit("auto", 2)] * 2


class Predicts(Toy):
    def predict_step(self, ids, index, dataloader_idx=0):
        return {"ids": ids, "names": [f"sample {i}" for i in ids.tolist()]}


def joined(predictions):
    assert all(batch["names"] == [f"sample {i}" for i in batch["ids"].tolist()] for batch in predictions)
    return torch.cat([batch["ids"] for batch in predictions]).tolist()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_predictions_come_whole_and_in_order(transport):
    def predict():
        sampled = loader(7, sampler=DistributedSampler(range(7), num_replicas=3, rank=rank(), shuffle=False))
        results = trainer({"transport": transport}).predict(Predicts(), [loader(11), loader(1), sampled])
        own = trainer({"transport": transport, "gather_predictions": False}).predict(Predicts(), loader(6))
        return [joined(predictions) for predictions in (*results, own)]

    assert run_ranks(predict, 3) == [[list(range(11)), [0], list(range(7)), [2 * r, 2 * r + 1]] for r in range(3)]


def test_predictions_of_a_step_that_gathers_lose_their_padding():
    class Model(Predicts):
        def predict_step(self, ids, index):
            self.all_gather(ids)
            return super().predict_step(ids, index)

    results = run_ranks(lambda: [joined(trainer().predict(Model(), loader(count))) for count in (5, 7)])
    assert results == [[list(range(5)), list(range(7))]] * 2


def test_a_writer_gets_its_rank_s_samples_with_their_indices():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            assert prediction["ids"].tolist() == indices

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            assert [batch["ids"].tolist() for batch in predictions] == indices[0]
            self.written = indices[0]

    def predict():
        writer = Writer("batch_and_epoch")
        data = loader(5, num_workers=1)
        assert trainer(callbacks=[writer]).predict(Predicts(), data, return_predictions=False) is None
        return writer.written

    assert run_ranks(predict) == [[[0, 1], [4]], [[2, 3]]]


def test_the_caller_of_short_lived_ranks_ends_with_everyone_s_metric_state():
    class Model(Toy):
        def build(self):
            self.total = torchmetrics.SumMetric()

        def test_step(self, ids, index):
            self.total.update(ids)

    model, run = Model(), trainer("lockstep", devices=2)
    for calls in (1, 2):
        run.test(model, loader(7), verbose=False)
        assert model.total.compute() == 21 * calls
