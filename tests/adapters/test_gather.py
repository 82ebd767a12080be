"""`gather` during a batch, against one process at the joint batch size."""

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from lightning_lockstep import gather
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, features, loader, notices, plain, rank, trainer, weights


class Contrastive(Toy):
    def build(self):
        self.other, self.temperature = nn.Linear(3, 4), nn.Parameter(torch.tensor(0.7))

    def loss(self, ids):
        left, right = gather((self.hidden(ids), self.other(features(2 * ids))))
        return functional.cross_entropy(left @ right.T / self.temperature, torch.arange(len(left)))

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, ids, index):
        self.log("validation", self.loss(ids))


class Symmetric(Contrastive):
    def loss(self, ids):
        scores = gather(self.hidden(ids)) @ gather(self.other(features(2 * ids))).T
        labels = torch.arange(len(scores))
        return (functional.cross_entropy(scores, labels) + functional.cross_entropy(scores.T, labels)) / 2


class Mixed(Contrastive):
    def loss(self, ids):
        return super().loss(ids) + 0.5 * self.errors(ids).mean()


class Dice(Contrastive):
    """It has several rows a sample, in two calls."""

    def loss(self, ids):
        truth = gather((ids[:, None] + torch.arange(4)).flatten() % 3 == 0)
        found = gather({"pixels": self.hidden(ids).sigmoid().flatten(), "unused": self.other(features(ids))})["pixels"]
        return 1 - 2 * (found * truth).sum() / (found.sum() + truth.sum())


class OwnRowsAgainstAll(Contrastive):
    def loss(self, ids):
        keys, everyone = gather([self.other(features(ids)), ids])
        return functional.cross_entropy(self.hidden(ids) @ keys.T, (ids[:, None] == everyone).int().argmax(1))


class Chained(Contrastive):
    def loss(self, ids):
        centred = self.hidden(ids) - gather(self.other(features(ids))).mean(0)
        return gather(centred).cumsum(0).square().mean()


class Filtered(Contrastive):
    """Some ranks have no rows, and give a tensor that has no graph either."""

    def loss(self, ids):
        chosen = ids[ids % 6 < 1]
        return gather(self.hidden(chosen) if len(chosen) else torch.empty(0)).sum(0).square().mean()


class OneRankHasTheLoss(Contrastive):
    def training_step(self, ids, index):
        loss = self.loss(ids)
        return None if self.global_rank else loss


class Manual(Mixed):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.differentiate(super().training_step(ids, index))
        self.optimizers().step()

    def differentiate(self, loss):
        self.manual_backward(loss)


class OwnBackward(Manual):
    def differentiate(self, loss):
        loss.backward()


class TwoLoaders(Contrastive):
    def training_step(self, batch, index):
        return self.loss(batch[0]) + Dice.loss(self, batch[1])


def outcome(model, strategy, batch_size, samples, **options):
    data = loader(samples, batch_size)
    if isinstance(model, TwoLoaders):
        data = [data, loader(samples, batch_size)]
    fitter = trainer(strategy, **options)
    fitter.fit(model, data, loader(7, batch_size))
    return weights(model), {name: value.item() for name, value in fitter.callback_metrics.items()}


# The last batch is ragged with 17 samples, has one stand-in with 15, and two with 13.
SCENARIOS = {
    "ragged": (Symmetric, 17, {}, {}),
    "stand-ins": (Contrastive, 13, {}, {}),
    "a local term": (Mixed, 17, {"transport": "distributed", "bucket_cap_mb": 0}, {}),
    "accumulation": (Mixed, 15, {}, {"accumulate_grad_batches": 2}),
    "dice": (Dice, 15, {"unused_parameters": "ignore"}, {}),
    "own rows against all": (OwnRowsAgainstAll, 15, {}, {}),
    "chained": (Chained, 15, {}, {}),
    "filtered": (Filtered, 15, {}, {}),
    "one rank has the loss": (OneRankHasTheLoss, 15, {}, {}),
    "manual": (Manual, 23, {}, {}),
    "manual with stand-ins": (Manual, 13, {}, {}),
    "a backward of one's own": (OwnBackward, 17, {}, {}),
    "padded": (Contrastive, 17, {"last_batch": "pad"}, {}),
    "two loaders": (TwoLoaders, 14, {}, {}),
    "batch sizes by rank": (Mixed, 15, {}, {}),
}


@pytest.fixture(scope="module")
def results():
    def work():
        found = {}
        for name, (build, samples, strategy, options) in SCENARIOS.items():
            with notices() as told:
                on_ranks = outcome(build(), strategy, rank() + 1 if "by rank" in name else 2, samples, **options)
            found[name] = on_ranks, told, None if rank() else outcome(build(), "auto", 6, samples, **options)
        return found

    return run_ranks(work, 3)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_loss_over_gathered_rows_trains_and_logs_as_in_one_process(results, name):
    _, told, (expected, logged) = results[0][name]
    assert_all_equal([found[name][0][0] for found in results], expected)
    assert [found[name][0][1] for found in results] == [pytest.approx(logged, abs=1e-6)] * 3
    assert not [text for text in told if "padded" in text]


def test_a_first_gather_on_the_ragged_batch_wakes_the_ranks_that_sit_it_out():
    class Model(Toy):
        def validation_step(self, ids, index):
            if index == 1:
                nest = {"ids": ids, "names": [f"s{i}" for i in ids], "half": ids.numpy() / 2, "nothing": None}
                self.seen.append(gather({**nest, "narrow": (ids.bfloat16(), ids.short())}))
            return ids

        test_step = predict_step = validation_step

    def work():
        model = Model()
        trainer().validate(model, loader(9), verbose=False)
        trainer().test(model, loader(9), verbose=False)
        return torch.cat(trainer().predict(model, loader(9))).tolist(), model.seen

    for predictions, seen in run_ranks(work, 3):
        assert predictions == list(range(9)) and len(seen) == 3
        for nest in seen:
            assert [each.tolist() for each in (nest["ids"], *nest["narrow"])] == [[6, 7, 8]] * 3
            assert nest["names"] == ["s6", "s7", "s8"] and nest["nothing"] is None
            np.testing.assert_array_equal(nest["half"], [3, 3.5, 4])


def test_a_collate_function_gathers_its_batch():
    def work():
        seen = []

        def collate(ids):
            seen.append(gather(torch.stack(ids)).tolist())
            return torch.stack(ids)

        trainer().fit(Toy(), loader(5, collate_fn=collate))
        return seen

    assert run_ranks(work) == [[[0, 1, 2, 3], [4]]] * 2


class Unchanged(Toy):
    def training_step(self, ids, index):
        assert gather(ids) is ids and gather(self.seen) is self.seen
        return super().training_step(ids, index)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strategy, devices", [("auto", 1), ("lockstep_dp", 2)])
def test_in_one_process_it_returns_its_argument(strategy, devices):
    trainer(strategy, devices=devices).fit(model := Unchanged(), loader(4))
    assert model.seen == [[0, 1], [2, 3]] and gather(model) is model


def test_it_returns_its_argument_in_a_hooks_own_trainer_and_after_the_fit():
    class Model(Contrastive):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                trainer("auto").fit(probe := Unchanged(), loader(2))
                self.seen = probe.seen

    def work():
        trainer().fit(model := Model(), loader(7))
        with notices() as told:
            return weights(model), model.seen, plain(Contrastive(), [range(4), range(4, 7)]), told

    (first, seen, expected, told), (second, *_) = run_ranks(work)
    assert_all_equal([first, second], expected)
    assert seen == [[0, 1]] and not told


def test_under_ddp_it_raises_and_in_a_plain_loop_on_such_ranks_it_warns():
    def work():
        ranks = LightningEnvironment()
        with pytest.raises(ValueError, match="2 ranks under DDPStrategy"):
            trainer("ddp", plugins=[ranks]).fit(Contrastive(), loader(8))
        with notices() as told:
            assert gather(ranks) is ranks
        return told

    assert "returns this rank's own rows" in run_ranks(work)[0][0]


def second_derivative(model, ids):
    return torch.autograd.grad(gather(model.hidden(ids)).prod(), model.body.bias, create_graph=True)[0]


MISTAKES = {
    "only one rank calls": (lambda m, ids: m.hidden(ids) if rank() else gather(m.hidden(ids)), "in gather"),
    "only one rank's loss has it": (lambda m, ids: (gather(m.hidden(ids)), m.hidden(ids))[rank()], "gather's backward"),
    "different calls": (lambda m, ids: (gather(m.hidden(ids)), gather(m.hidden(ids)))[rank()], "different calls"),
    "different keys": (lambda m, ids: gather({rank(): ids}), "{'x[1]': 'Tensor'} on rank 1"),
    "different widths": (lambda m, ids: gather(torch.ones(2, 3 + rank())), "(2, 4) of torch.float32 on rank 1"),
    "a single value": (lambda m, ids: gather({"loss": Toy.loss(m, ids)}), "x['loss'] has none"),
    "rows among padding": (lambda m, ids: gather(m.hidden(ids).flatten()), "cannot tell which rows are repeats"),
    "a second derivative": (second_derivative, "no second derivative"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_stops_all_ranks_with_its_cause(name):
    compute, message = MISTAKES[name]

    class Model(Toy):
        def loss(self, ids):
            return compute(self, ids).sum()

    strategy = {"last_batch": "pad" if "padding" in name else "auto"}
    for ended in try_ranks(lambda: trainer(strategy).fit(Model(), loader(7)), timeout_s=60):
        assert message in ended.error


def test_a_loaders_worker_is_refused():
    def work():
        trainer().fit(Toy(), DataLoader(range(4), num_workers=1, collate_fn=gather))

    assert all("in a DataLoader's worker" in ended.error for ended in try_ranks(work))


class SquaresInNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.save_for_backward(rows)
        return torch.from_numpy(np.square(rows.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Kernel(nn.Module):
    def forward(self, rows):
        return SquaresInNumPy.apply(rows).flatten() + 1


class SumsOutOfSight(Toy):
    def __init__(self, kind):
        super().__init__()
        example = torch.ones(2, 4, dtype=torch.float64)
        self.square = {
            "a module": Kernel,
            "a custom function": lambda: SquaresInNumPy.apply,
            "a traced function": lambda: torch.jit.trace(lambda rows: rows.square(), example),
        }[kind]()

    def loss(self, ids):
        return self.square(gather(self.hidden(ids))).sum() / 10 + self.errors(ids).mean()


@pytest.mark.parametrize(("kind", "told"), [("a module", 0), ("a custom function", 1), ("a traced function", 1)])
@pytest.mark.parametrize(("ranks", "count"), [(2, 9), (2, 11), (3, 14)])
def test_gathered_rows_count_once_after_code_that_cannot_be_followed(kind, told, ranks, count):
    def work():
        model = SumsOutOfSight(kind)
        with notices() as texts:
            trainer().fit(model, loader(count))
        return weights(model), texts

    by_rank, texts = zip(*run_ranks(work, ranks), strict=True)
    assert_all_equal(by_rank, plain(SumsOutOfSight(kind), loader(count, 2 * ranks)))
    assert ["cannot be followed" in text for text in texts[0]] == [True] * told, texts[0]
