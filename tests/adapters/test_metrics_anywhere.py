"""A Metric gives one process's value wherever it is kept and whenever it is made."""

import collections
import gc
import weakref
from types import SimpleNamespace

import lightning as L
import pytest
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.retrieval import RetrievalMAP

from tests.ranks import run_ranks
from tests.toys import Toy, loader, notices, trainer


class Scores:
    """No Module, and no container. Its metrics have list states with and without a reduction, and a sum."""

    def __init__(self):
        self.area, self.retrieval, self.total = BinaryAUROC(), RetrievalMAP(), SumMetric()

    def update(self, ids):
        scores, labels = (ids * 1.7).sin().sigmoid(), (ids % 3 == 0).long()
        self.area.update(scores, labels)
        self.retrieval.update(scores, labels, indexes=ids // 5)
        self.total(ids + 1.0)

    def compute(self):
        return [float(metric.compute()) for metric in (self.area, self.retrieval, self.total)]


class Data(L.LightningDataModule):
    def __init__(self, count, size):
        super().__init__()
        self.scores, self.loader = Scores(), loader(count, size)

    def train_dataloader(self):
        return self.loader

    def test_dataloader(self):
        return self.loader


class Keeps(L.Callback):
    def __init__(self):
        self.deep = {"a": [SimpleNamespace(scores=Scores())]}


class Everywhere(Toy):
    def __init__(self, find_outsider):
        super().__init__()
        self.plain, self.find_outsider = {"scores": Scores()}, find_outsider

    def on_train_epoch_start(self):
        self.late = Scores()

    def scores(self):
        deep = self.trainer.callbacks[0].deep["a"][0].scores
        return [self.plain["scores"], self.late, deep, self.trainer.datamodule.scores, self.find_outsider()]

    def training_step(self, ids, index):
        for scores in self.scores():
            scores.update(ids)
        return self.loss(ids)

    def on_train_epoch_end(self):
        self.seen += [value for scores in self.scores() for value in scores.compute()]

    on_test_epoch_start, test_step, on_test_epoch_end = on_train_epoch_start, training_step, on_train_epoch_end


def test_in_hooks_and_after_the_call_with_ranks_that_have_fewer_batches_or_none():
    def values(strategy, size):
        found = []
        for stage, count in [("fit", 13), ("fit", 2), ("test", 13), ("test", 2)]:
            outsider = Scores()
            model, run = Everywhere(lambda outsider=outsider: outsider), trainer(strategy, callbacks=Keeps())
            getattr(run, stage)(model, datamodule=Data(count, size))
            outsider.retrieval._computed = outsider.area._computed = None  # so that they sync again
            found += [*model.seen, *outsider.compute()]
        return found

    assert run_ranks(lambda: values(None, 2), 3) == [pytest.approx(values("auto", 6))] * 3


def test_a_metric_that_a_stand_in_makes_or_copies_holds_nothing_of_its_batch():
    class Model(Toy):
        def build(self):
            self.means, self.template = collections.defaultdict(MeanMetric), MetricCollection([CatMetric()])

        def training_step(self, ids, index):
            self.means[index].update(ids + 1.0)
            self.copy = self.template.clone()
            self.copy.update(ids + 1.0)
            return self.loss(ids)

    def values(strategy, size):
        trainer(strategy).fit(model := Model(), loader(7, size))
        return [float(mean.compute()) for mean in model.means.values()], model.copy.compute()["CatMetric"].tolist()

    assert run_ranks(lambda: values(None, 2), 3) == [values("auto", 6)] * 3


def test_no_metric_is_kept_alive_and_the_class_is_put_back():
    class Model(Toy):
        def training_step(self, ids, index):
            self.seen.append(weakref.ref(metric := SumMetric()))
            metric(ids)
            metric.compute()
            return self.loss(ids)

        def on_train_end(self):
            gc.collect()
            assert not any(metric() for metric in self.seen)

    def work():
        before = dict(vars(Metric))
        (run := trainer()).fit(Model(), loader(5))
        run.strategy.close()
        return all(vars(Metric)[name] is value for name, value in before.items())

    assert run_ranks(work) == [True, True]


@pytest.mark.interpreters
def test_the_caller_of_short_lived_ranks_gets_the_states_or_is_told():
    def tested(strategy, size, **options):
        outsider = Scores()
        model, run = Everywhere(lambda: outsider), trainer(strategy, callbacks=Keeps(), **options)
        with notices() as texts:
            for _ in range(2):
                run.test(model, datamodule=Data(9, size), verbose=False)
        return [value for scores in model.scores()[:-1] for value in scores.compute()], texts

    values, texts = tested("lockstep", 2, devices=2)
    assert values == pytest.approx(tested("auto", 4)[0])
    assert "gave to a global BinaryAUROC, a global RetrievalMAP, a global SumMetric." in " ".join(texts)
