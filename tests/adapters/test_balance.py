"""`balance_by` changes who has which sample, and nothing else."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, DistributedSampler, Subset, WeightedRandomSampler
from torchmetrics import SumMetric

from lightning_lockstep import LockstepStrategy, gather
from lightning_lockstep.errors import ConfigurationError, LockstepError
from tests.ranks import run_ranks
from tests.sequences import BALANCED, Sequences, Tagger, collate, length_of, sequences
from tests.toys import LIGHTNING, Stream, Toy, assert_all_equal, notices, rank, trainer, weights


def results(model, make_loader, strategy, **options):
    """The weights, the logged values and the predictions, as one vector."""
    L.seed_everything(0, verbose=False)
    run = trainer(strategy, **{"max_epochs": 2, **options})
    run.fit(model, make_loader(), make_loader())
    logged = [value.double().view(1) for _, value in sorted(run.callback_metrics.items())]
    predictions = run.predict(model, make_loader())
    columns = [torch.cat([each[name] for each in predictions]).flatten() for name in ("ids", "pooled")]
    return torch.cat([weights(model), *logged, *columns])


def largest_padded(seen_by_rank):
    return [max(len(ids) * max(map(length_of, ids)) for ids in step) for step in zip(*seen_by_rank, strict=True)]


class UnevenBatches:
    if LIGHTNING < (2, 6):  # It reads this of any loader that validates, under every strategy.
        sampler = None

    def __init__(self, joined):
        self.batches = [list(range(start, start + 2 + start % 3)) for start in range(0, 24, 4)]
        if joined:
            self.batches = [[i for batch in self.batches[start : start + 3] for i in batch] for start in (0, 3)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def nested():
    return Subset(ConcatDataset([Sequences(9), Subset(Sequences(20, 9), range(19, 0, -1))]), range(2, 27))


LOADERS = {
    "in order": lambda size: sequences(size),
    "shuffled in workers": lambda size: sequences(size, shuffle=True, num_workers=1, drop_last=True),
    "fewer samples than ranks": lambda size: sequences(size, count=14),
    "sampler": lambda size: sequences(size, sampler=WeightedRandomSampler(torch.ones(29), 25)),
    "batch sampler": lambda size: DataLoader(Sequences(), batch_sampler=UnevenBatches(size > 4), collate_fn=collate),
    "nested": lambda size: DataLoader(nested(), batch_sampler=BatchSampler(range(25), size, False), collate_fn=collate),
}


@pytest.mark.parametrize("name", LOADERS)
def test_weights_logged_values_and_predictions_are_one_processs(name):
    def work():
        with notices() as told:
            found = results(model := Tagger(), lambda: LOADERS[name](4), BALANCED)
        assert told == []
        return found, model.seen

    found, seen = zip(*run_ranks(work, 3), strict=True)
    assert_all_equal(found, results(Tagger(), lambda: LOADERS[name](12), "auto"), tolerance=1e-6)
    assert any(len({len(ids) for ids in step}) > 1 for step in list(zip(*seen, strict=True))[:1])


@pytest.mark.parametrize("cost", ["padded", "sum"])
def test_split_batches_and_accumulation(cost):
    options = {**BALANCED, "split_batches": True, "batch_cost": cost}
    found = run_ranks(lambda: results(Tagger(), lambda: sequences(7), options, accumulate_grad_batches=2))
    assert_all_equal(found, results(Tagger(), lambda: sequences(7), "auto", accumulate_grad_batches=2), tolerance=1e-6)


def test_the_largest_batch_shrinks_and_lengths_are_read_once():
    def work():
        asked, data = [], sequences(4, count=24)
        trainer({"balance_by": lambda rows: asked.append(1) or rows.lengths}, max_epochs=2).fit(
            m := Tagger(), data, data
        )
        return m.seen[:3], len(asked)

    seen, asked = zip(*run_ranks(work), strict=True)
    assert (largest_padded(seen), asked) == ([35, 35, 35], (1, 1))


def test_batch_norm_gets_two_samples_on_each_rank():
    class Normalised(Tagger):
        def build(self):
            self.norm = nn.BatchNorm1d(4)

        def loss(self, batch):
            return self.head(self.norm(self.pooled(batch))).square().mean()

    def work():
        trainer(BALANCED).fit(model := Normalised(), sequences(4, count=24))
        return list(map(len, model.seen))

    assert run_ranks(work) == [[2, 2, 2], [6, 6, 6]]


@pytest.mark.parametrize("kind", ["independent", "paired"])
def test_a_step_with_several_loaders(kind):
    class Model(Tagger):
        def training_step(self, batch, index):
            self.seen.append(batch["a"][0].tolist())
            if kind == "paired":
                return self.head(self.pooled(batch["a"]) - self.pooled(batch["b"])).square().mean()
            return self.loss(batch["a"]) + self.pooled(batch["b"]).square().mean()

    def fit(strategy, size):
        count, factor = (24, 1) if kind == "paired" else (36, 2)
        other = DataLoader(Sequences(count, start=5), size * factor, collate_fn=collate)
        with notices() as told:
            trainer(strategy).fit(model := Model(), {"a": sequences(size, count=24), "b": other})
        assert told == []
        return weights(model), len(model.seen[0])

    found, counts = zip(*run_ranks(lambda: fit(BALANCED, 4)), strict=True)
    assert_all_equal(found, fit("auto", 8)[0])
    assert counts[0] < counts[1]


def test_gather_keeps_the_datas_order():
    class Model(Tagger):
        def on_validation_epoch_start(self):
            self.outputs = []

        def loss(self, batch):
            tokens = batch[1][batch[1] >= 0]
            pooled, nodes, names = gather((self.pooled(batch), self.hidden(tokens), list(map(str, batch[0].tolist()))))
            self.seen.append(names)
            return pooled.diff(dim=0).square().mean() + self.head(nodes).diff(dim=0).square().mean()

        def validation_step(self, batch, index):
            self.outputs.append({"ids": batch[0], "names": list(map(str, batch[0].tolist()))})

        def on_validation_epoch_end(self):
            ids = torch.cat([each["ids"] for each in self.outputs])
            self.gathered = [each["names"] for each in gather(self.outputs)], gather(ids).tolist(), gather(ids.tolist())

    def fit(strategy, size):
        with notices() as told:
            trainer(strategy).fit(model := Model(), sequences(size), sequences(size, count=26))
        assert told == []
        return weights(model), (model.seen[1::2], model.gathered)

    found, gathered = zip(*run_ranks(lambda: fit(BALANCED, 4), 3), strict=True)
    expected = fit("auto", 12)
    assert_all_equal(found, expected[0])
    assert gathered == (expected[1],) * 3


def test_equal_counts_never_have_a_batchs_own_values_mixed():
    class Model(Tagger):
        def on_validation_start(self):
            self.tallies, self.doubled = [], []

        def validation_step(self, batch, index):
            self.tallies.append(torch.arange(4) + 10 * rank())
            self.seen.append(gather(self.tallies[-1]).tolist())
            self.doubled.append(gather(batch[0].repeat_interleave(2)).tolist())

        def on_validation_end(self):
            self.listed = [each.tolist() for each in gather(self.tallies)]
            self.joined = gather(torch.cat(self.tallies)).tolist()

    def validate(lengths):
        options = {"balance_by": lambda _: lengths, "batch_cost": "sum"}
        with notices() as told:
            trainer(options).validate(model := Model(), sequences(2, count=len(lengths)), verbose=False)
        return model.seen, model.listed, model.joined, model.doubled, len(told)

    equal, unequal = [9, 8, 2, 1], [1, 1, 1, 9]
    in_doubt, decided = run_ranks(lambda: (validate(equal), validate(unequal + equal)))[0]
    first, second = [0, 1, 2, 3], [10, 11, 12, 13]
    assert in_doubt == ([first + second], [first, second], first + second, [[0, 0, 3, 3, 1, 1, 2, 2]], 2)
    assert decided[:2] == ([first + second] * 2, [first, second] * 2)
    assert decided[3] == [[0, 0, 1, 1, 2, 2, 3, 3], [4, 4, 5, 5, 6, 6, 7, 7]]


def test_a_resume_is_exact_also_on_another_number_of_ranks(tmp_path):
    def fit(strategy, path=None):
        L.seed_everything(0, verbose=False)
        saves = [] if path else [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)]
        run = trainer(strategy, max_epochs=2, callbacks=saves, enable_checkpointing=not path)
        run.fit(model := Tagger(), sequences(6, shuffle=True), ckpt_path=path)
        return weights(model)

    options = {**BALANCED, "split_batches": True}
    unbroken = run_ranks(lambda: fit(options))[0]
    assert_all_equal(run_ranks(lambda: fit(options, tmp_path / "step=2.ckpt"), 3), unbroken)


class Communicates(Tagger):
    """From batch `first` on, its steps make a collective that counts on equal batches."""

    def __init__(self, how, first):
        super().__init__()
        self.how, self.first, self.calls = how, first, 0
        self.total = SumMetric()
        self.register_buffer("steps", torch.zeros(()))

    def loss(self, batch):
        self.calls += 1
        self.steps += 1
        self.total.update(batch[0].sum())
        self.log("ids", batch[0].double().sum(), reduce_fx="sum", on_step=False, on_epoch=True)
        pooled = self.pooled(batch)
        if self.calls <= self.first:
            return super().loss(batch)
        if self.how == "all_gather":
            centre = self.all_gather(pooled).mean((0, 1))
        elif self.how == "labels":
            dist.all_gather(ids := [torch.empty_like(batch[0]) for _ in range(2)], batch[0])
            centre = torch.cat(ids).double().mean()
        else:
            dist.all_reduce(centre := pooled.detach().mean(0))
        return super().loss(batch) + (pooled - centre / 2).square().mean()

    def on_validation_epoch_end(self):
        self.log_dict({"calls": self.calls, "steps": self.steps, "total": self.total.compute()}, reduce_fx="max")


@pytest.mark.parametrize(("how", "first", "workers"), [("all_gather", 0, 0), ("labels", 0, 1), ("all_reduce", 2, 1)])
def test_a_step_that_counts_on_equal_batches_is_left_unbalanced(how, first, workers):
    def work():
        def make_loader():
            return sequences(4, count=32, num_workers=workers)

        with notices() as told:
            found = results(model := Communicates(how, first), make_loader, BALANCED)
        expected = results(Communicates(how, first), make_loader, {})
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
        return [text.split()[0] for text in told if "left unbalanced" in text], len(told), list(map(len, model.seen))

    stages, count, sizes = run_ranks(work)[0]
    assert (stages, count) == (["training_step", "validation_step"], 2)
    assert sizes == [1] * first + [4] * (8 - first)


def test_a_manual_step_is_begun_again_with_its_parameters_as_they_were():
    class Manual(Communicates):
        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (self.body, self.head)]

    def fit(strategy):
        model = Manual("all_gather", 0)
        model.automatic_optimization = False
        (run := trainer(strategy)).fit(model, sequences(4, count=24))
        return weights(model).tolist(), run.global_step

    assert run_ranks(lambda: fit(BALANCED) == fit({})) == [True, True]


def test_an_all_reduced_count_leaves_the_batches_balanced():
    class Model(Tagger):
        def loss(self, batch):
            dist.all_reduce(count := torch.tensor(len(batch[0])))
            return self.head(self.pooled(batch)).square().sum() * 2 / count

    def fit(strategy):
        trainer(strategy).fit(model := Model(), sequences(4, count=24))
        return weights(model), list(map(len, model.seen))

    (found, sizes), (expected, _) = run_ranks(lambda: (fit(BALANCED), fit({})))[0]
    assert_all_equal([found], expected)
    assert sizes == [1, 1, 1]


def test_a_hook_that_gathers_after_the_step_finds_plain_batches():
    class Model(Tagger):
        def on_train_batch_end(self, outputs, batch, index):
            assert self.all_gather(batch[0]).shape == (2, 4)

    def fit():
        with notices() as told:
            trainer(BALANCED).fit(Model(), sequences(4, count=24))
        return told

    assert ["left unbalanced" in text for text in run_ranks(fit)[0]] == [True]


@pytest.mark.parametrize("pools", ["log", "reduce"])
def test_a_mean_of_means_after_the_sanity_check_leaves_validation_unbalanced(pools):
    class Model(Tagger):
        def on_validation_epoch_start(self):
            self.losses = []

        def validation_step(self, batch, index):
            self.losses.append(self.loss(batch))

        def on_validation_epoch_end(self):
            mean = torch.stack(self.losses).mean()
            self.log("mean", mean if pools == "log" else self.trainer.strategy.reduce(mean))

    def fit(strategy):
        with notices() as told:
            (run := trainer(strategy, num_sanity_val_steps=2)).fit(Model(), *[sequences(4, count=24)] * 2)
        return float(run.callback_metrics["mean"]), told

    (found, told), (expected, _) = run_ranks(lambda: (fit(BALANCED), fit({})))[0]
    assert found == pytest.approx(expected)
    assert sum("means is then biased" in text for text in told) == 1


def test_a_stream_is_left_unbalanced_with_one_notice():
    def fit():
        with notices() as told:
            trainer(BALANCED, max_epochs=2).fit(model := Toy(), DataLoader(Stream([4, 4]), 2))
        return told, model.seen

    told, seen = run_ranks(fit)[0]
    assert ["leaves the train loader unbalanced, since it is a stream" in text for text in told] == [True]
    assert seen == [[0, 1], [2, 3]] * 2


class Rebatches(DataLoader):
    def __iter__(self):
        for ids in BatchSampler(self.sampler, self.batch_size, False):
            yield collate(ids)


REFUSALS = {
    "val loader 1, since its list has no attribute": lambda: (BALANCED, sequences(2), [sequences(2), DataLoader([1])]),
    "train loader, since last_batch='pad'": lambda: ({**BALANCED, "last_batch": "pad"}, sequences(2), None),
    "since each rank has a sampler": lambda: (
        BALANCED,
        sequences(2, sampler=DistributedSampler(range(29), 2, rank())),
        None,
    ),
    "its batch size is 2 on rank 0 and 3 on rank 1": lambda: (BALANCED, sequences(2 + rank()), None),
    "train loader differ by rank": lambda: ({"balance_by": lambda rows: [rank()] * 29}, sequences(2), None),
    "its class reads `sampler`": lambda: (BALANCED, Rebatches(Sequences(), 2), None),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_balanced_is_refused(message):
    class Model(Tagger):
        def validation_step(self, batch, index, dataloader_idx=0):
            pass

    def fit():
        options, training, validation = REFUSALS[message]()
        with pytest.raises(LockstepError, match=message):
            trainer(options).fit(Model(), training, validation)

    run_ranks(fit)


def test_lengths_themselves_are_no_value_for_the_option():
    with pytest.raises(ConfigurationError, match="each data set has its own lengths"):
        LockstepStrategy(balance_by=[1, 2, 3])
