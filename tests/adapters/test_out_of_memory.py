"""`on_oom="split"`: a run in which a rank splits its batches is the run in which nobody had to."""

import weakref
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torchmetrics import MeanSquaredError, SumMetric
from torchmetrics.regression import SpearmanCorrCoef

from lightning_lockstep import LockstepStrategy, ParameterServerStrategy, gather
from lightning_lockstep.data.rows import join_rows
from lightning_lockstep.errors import ConfigurationError
from tests.entropies import LOSSES, Classifier, Manual, Seen
from tests.ranks import run_ranks, try_ranks
from tests.toys import ONE_PARAMETER_A_BUCKET, Toy, fitted, loader, notices, rank, trainer, weights

SPLIT = {"on_oom": "split", **ONE_PARAMETER_A_BUCKET}


class Short(Classifier):
    """The last rank has room for `room` samples. It runs out at the end of the step, or at the end of backward."""

    def __init__(self, kind, where=None, room=2, from_step=0):
        super().__init__(kind)
        self.where, self.room, self.from_step, self.sizes = where, room, from_step, []

    def build(self):
        super().build()
        self.metrics = nn.ModuleList(nn.ModuleList([SumMetric(), MeanSquaredError(), SpearmanCorrCoef()]) for _ in "tv")

    def is_short(self, ids, where):
        is_last = self.global_rank == self.trainer.world_size - 1
        return is_last and where == self.where and len(ids) > self.room and self.global_step >= self.from_step

    def hidden(self, ids):
        hidden = super().hidden(ids)
        if hidden.requires_grad and self.is_short(ids, "backward"):
            hidden.register_hook(run_out)
        return hidden

    def measure(self, ids, stage):
        self.sizes.append(len(ids))
        errors = self.errors(ids).detach()
        samples, error, ranking = self.metrics[stage != "train"]
        samples.update(len(ids))
        error(errors, ids.double() / 9)
        ranking.update(errors, ids.double())
        self.log_dict({f"{stage} error": error}, on_step=stage == "train", on_epoch=True)
        self.log_dict({f"{stage} samples": samples, f"{stage} ranking": ranking}, on_step=False, on_epoch=True)
        for reduction in ("mean", "sum", "max"):
            value = getattr(errors, reduction)()
            self.log(f"{stage} {reduction}", value, on_step=stage == "train", on_epoch=True, reduce_fx=reduction)
        odd = ids % 2
        self.log(f"{stage} odd", (errors * odd).sum() / odd.sum().clamp(min=1), batch_size=odd.sum(), on_epoch=True)
        if self.is_short(ids, "forward") or (stage != "train" and self.is_short(ids, "backward")):
            run_out()
        return errors

    def training_step(self, ids, index):
        loss = super().training_step(ids, index)
        return {"loss": loss, "errors": self.measure(ids, "train")}

    def validation_step(self, ids, index):
        self.measure(ids, "validation")

    def predict_step(self, ids):
        if self.where and self.is_short(ids, self.where):
            run_out()
        return {"scores": self.scores(ids), "pair": (ids, [str(number) for number in ids.tolist()])}


class Weighted(Short):
    def training_step(self, ids, index):
        units = (ids % 3).sum()
        self.log("loss", loss := (self.errors(ids) * (ids % 3)).sum() / units.clamp(min=1), on_epoch=True)
        return {"loss": loss, "errors": self.measure(ids, "train"), "weight": units}


class Scaled(Short):
    def setup(self, stage):
        self.trainer.strategy.precision_plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))


class KeepsGradients(Short):
    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)


class SeenInFull(Seen):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.values += [*outputs.values(), *(value for _, value in sorted(trainer.callback_metrics.items()))]


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def history(model, make_trainer, strategy, count=23, **options):
    """Batches have 7 samples a rank, and the last is ragged."""
    seen = SeenInFull()
    fit = make_trainer(strategy, callbacks=[seen], max_epochs=2, **options)
    fit.fit(model, loader(count, 7), loader(17, 7))
    predictions = fit.predict(model, loader(17, 7))
    assert [text for batch in predictions for text in batch["pair"][1]] == list(map(str, range(17)))
    values = [*seen.values, weights(model), *(batch["scores"] for batch in predictions)]
    return torch.cat([torch.as_tensor(value).detach().cpu().double().flatten() for value in values])


def assert_as_unsplit(make, strategy=None, make_trainer=trainer, **options):
    """On the ranks. Metrics compute in float32."""
    expected = history(make(), make_trainer, strategy, **options)
    for where, from_step in (("forward", 0), ("backward", 0), ("forward", 2), ("backward", 2)):
        model = make(where=where, from_step=from_step)
        found = history(model, make_trainer, {**SPLIT, **(strategy or {})}, **options)
        message = f"{make}, {where}, {from_step}: {{}}".format
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True, msg=message)
        assert min(model.sizes) <= 2 or rank() < model.trainer.world_size - 1


def test_weights_gradients_logs_outputs_and_predictions_are_the_unsplit_run_s():
    def work():
        for kind in (Classifier.squares, "tokens", "learned factors"):
            assert_as_unsplit(partial(Short, kind), {"transport": "distributed"})

    run_ranks(work)


CASES = {
    "accumulation": (partial(Short, "pixels"), {}, {"accumulate_grad_batches": 2, "count": 37}),
    "weights": (partial(Weighted, None), {}, {"accumulate_grad_batches": 2, "count": 37}),
    "a scaler": (partial(Scaled, "smoothing"), {}, {}),
    "the sharded update": (partial(Short, "with a mean"), {"shard_optimizer": True, "transport": "distributed"}, {}),
    "a zero_grad of the user's": (partial(KeepsGradients, "class weights"), {}, {}),
    "a stand-in": (partial(Short, "ordinary"), {}, {"count": 15}),
}


@pytest.mark.parametrize("name", CASES)
def test_with(name):
    make, strategy, options = CASES[name]
    run_ranks(lambda: assert_as_unsplit(make, strategy, **options))


def test_on_one_rank():
    run_ranks(lambda: assert_as_unsplit(partial(Short, "tokens")), 1)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_every_loss_gets_its_gradient(where):
    def work():
        for kind in LOSSES:
            found = fitted(Short(kind, where, room=1), loader(13, 3), SPLIT)
            torch.testing.assert_close(found, fitted(Short(kind), loader(13, 3)), rtol=0, atol=1e-10, msg=kind)

    run_ranks(work)


class Editing(Short):
    def training_step(self, batch, index):
        batch["ids"] += batch.pop("shift")
        return super().training_step(batch["ids"], index)


class TwoLoaders(Short):
    def training_step(self, batch, index):
        return super().training_step(batch[0], index)["loss"] + self.loss(batch[1])


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_step_that_edits_its_batch_several_loaders_and_a_padded_batch(where):
    def as_dict(ids):
        return {"ids": torch.stack(ids), "shift": 1}

    def work():
        for kind in (Classifier.squares, "tokens"):
            for make, data, strategy in (
                (Editing, loader(28, 7, collate_fn=as_dict), {}),
                (TwoLoaders, [loader(28, 7), loader(28, 7)], {}),
                (Short, loader(3, 7), {"last_batch": "pad"}),  # rank 1 holds its one sample twice
            ):
                found = fitted(make(kind, where, room=1), data, {**SPLIT, **strategy})
                torch.testing.assert_close(found, fitted(make(kind), data, strategy), rtol=0, atol=1e-10)

    run_ranks(work)


def test_a_tuple_s_fields_and_a_squeezed_sample_are_joined():
    parts = [(torch.tensor(1.0), torch.ones(2)), (torch.tensor(3.0), torch.zeros(2))]
    torch.testing.assert_close(join_rows(parts, [2, 2]), (torch.tensor(2.0), torch.tensor([1.0, 1, 0, 0])))
    assert join_rows([torch.ones(2), torch.tensor(0.0)], [2, 1]).tolist() == [1, 1, 0]


def test_the_size_is_remembered_the_others_only_wait_and_one_notice_is_given():
    def work():
        with notices() as told:
            fitted(model := Short("ordinary", "forward"), loader(28, 7), {**SPLIT, "unused_parameters": "ignore"})
        return model.sizes, [text for text in told if "memory" in text or "BatchNorm" in text]

    (whole, told), (split, nothing) = run_ranks(work)
    assert (whole, split) == ([7, 7], [7, 4, *[2, 2, 2, 1] * 4])  # The parts run for their outputs, and again.
    assert len(told) == 1 and told[0].startswith("Rank 1 ran out of memory in training_step") and "at most 2" in told[0]
    assert nothing == []


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failed_attempt_leaves_no_tensor_and_no_edit_of_a_buffer(where):
    class Watching(Toy):
        def build(self):
            self.register_buffer("count", torch.zeros(()))
            self.earlier, self.alive = [], []

        def training_step(self, ids, index):
            self.alive.append(sum(each() is not None for each in self.earlier))
            self.count += len(ids)
            kept = torch.ones(len(ids), 4, dtype=torch.float64)  # the graph alone holds it
            self.earlier.append(weakref.ref(kept))
            hidden = self.hidden(ids) * kept
            scores = self.head(hidden)
            self.log("loss", loss := F.cross_entropy(scores.expand(-1, 2) * hidden[:, :2], ids % 2))
            if len(ids) > 2:
                run_out() if where == "forward" else scores.register_hook(run_out)
            return {"loss": loss, "scores": scores}

    def work():
        fitted(model := Watching(), loader(14, 7), SPLIT)
        return model.alive, model.count.item()

    assert run_ranks(work) == [([0] * {"forward": 10, "backward": 6}[where], 7)] * 2


def test_batch_norm_gets_a_warning():
    class Normalised(Short):
        def build(self):
            super().build()
            self.norm = nn.BatchNorm1d(4)

        def hidden(self, ids):
            return self.norm(super().hidden(ids))

    def work():
        with notices() as told:
            fitted(Normalised("ordinary", "forward"), loader(8, 4), SPLIT)
        return sum("BatchNorm normalises each part by itself" in text for text in told)

    assert run_ranks(work) == [1, 0]


def gathers_first(model, ids):
    return gather(model.errors(ids)).mean()


def gathers_last(model, ids):
    if model.is_short(ids, "forward"):
        run_out()
    return gathers_first(model, ids)


def gathers_later(model, ids):
    return gathers_first(model, ids) if model.global_step else model.errors(ids).mean()


def negative_for_parts(ids):
    return -1 if len(ids) < 7 else 7


class ShortManual(Manual):
    def training_step(self, ids, index):
        return run_out() if self.global_rank else super().training_step(ids, index)


@pytest.mark.parametrize(
    ("make", "strategy", "message"),
    [
        (partial(Short, "ordinary", "forward", room=0), SPLIT, "even one sample does not fit"),
        (partial(Short, "ordinary", "backward", room=0), SPLIT, "even one sample does not fit"),
        (partial(Short, gathers_first, "backward"), SPLIT, "the step makes collectives"),
        (partial(Short, gathers_last, "forward"), SPLIT, "the step makes collectives"),
        (partial(Short, gathers_later, "forward"), SPLIT, "the step makes collectives"),
        (
            partial(Short, "ordinary", "forward"),
            {**SPLIT, "loss_weight": negative_for_parts},
            "loss_weight returned -1",
        ),
        (partial(ShortManual, "ordinary"), SPLIT, "under manual optimization"),
        (partial(Short, "ordinary", "forward"), {}, 'LockstepStrategy(on_oom="split")'),
    ],
)
def test_all_ranks_stop_with_the_reason(make, strategy, message):
    for outcome in try_ranks(lambda: fitted(make(), loader(28, 7), strategy)):
        assert message in outcome.error


def test_bad_options_are_refused():
    with pytest.raises(ConfigurationError, match="on_oom='retry' is not valid"):
        LockstepStrategy(on_oom="retry")
    with pytest.raises(ConfigurationError, match="parameter server"):
        ParameterServerStrategy(remote="head", on_oom="split")
