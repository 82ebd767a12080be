"""Models that make a reducer's life hard, each against one process, on both transports and with many buckets."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.ranks import run_ranks, try_ranks
from tests.toys import (
    ONE_PARAMETER_A_BUCKET,
    TRANSPORTS,
    Toy,
    assert_all_equal,
    features,
    fitted,
    loader,
    notices,
    plain,
    rank,
    reducer_of,
    trainer,
    weights,
)


class Tied(Toy):
    def build(self):
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def hidden(self, ids):
        return self.second(self.first(super().hidden(ids)).tanh())


class NeverUsed(Toy):
    def build(self):
        self.spare = nn.Linear(2, 2)


class Routed(Toy):
    """Which layers get a gradient differs by rank and by step, and some are first used late."""

    def build(self):
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def hidden(self, ids):
        rows = super().hidden(ids)
        return torch.stack([self.experts[int(i) // 3](row) for i, row in zip(ids, rows, strict=True)])


class Reentrant(Toy):
    """The shared layer's gradient arrives a number of times that depends on the data."""

    reentrant = True

    def build(self):
        self.shared = nn.Linear(4, 4)

    def hidden(self, ids):
        rows = []
        for i, row in zip(ids, super().hidden(ids), strict=True):
            for _ in range(1 + int(i) // 4):
                row = checkpoint(self.shared, row, use_reentrant=self.reentrant)
            rows.append(row)
        return torch.stack(rows)


class NonReentrant(Reentrant):
    reentrant = False


class Sparse(Toy):
    """One table is declared sparse, one is sparse only at run time, and one is sparse for some samples only."""

    def build(self):
        self.table = nn.Embedding(11, 4, sparse=True)
        self.raw, self.mixed = nn.Parameter(torch.randn(11, 4)), nn.Parameter(torch.randn(11, 4))

    def hidden(self, ids):
        embed = nn.functional.embedding
        mixed = torch.stack([embed(i, self.mixed, sparse=bool(i % 4 < 2)) for i in ids])
        return super().hidden(ids) + self.table(ids) + embed(ids, self.raw, sparse=True) + mixed

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SparseButTied(Sparse):
    def hidden(self, ids):
        return super().hidden(ids) + self.table.weight.mean(0)


class ChannelsLast(Toy):
    def build(self):
        self.convolution = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)

    def hidden(self, ids):
        image = super().hidden(ids).repeat(1, 2).view(-1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
        return self.convolution(image).flatten(1)


class Large(Toy):
    """Big enough for the paths that slice a tensor, with sizes that no rank count divides."""

    def build(self):
        self.wide, self.narrow = nn.Linear(4, 30011), nn.Linear(30011, 4)

    def hidden(self, ids):
        return self.narrow(self.wide(super().hidden(ids)).tanh()) / 100


class LargeReentrant(Large):
    """A large layer's gradient arrives again after its bucket has left, a number of times that depends on the data."""

    def hidden(self, ids):
        rows = []
        for i, row in zip(ids, Toy.hidden(self, ids), strict=True):
            for _ in range(1 + int(i) // 4):
                row = checkpoint(lambda row: self.narrow(self.wide(row).tanh()) / 100, row, use_reentrant=True)
            rows.append(row)
        return torch.stack(rows)


class MixedDtypes(Toy):
    def __init__(self):
        super().__init__()
        self.single = nn.Parameter(torch.ones(4, dtype=torch.float32))
        self.complex = nn.Parameter(torch.ones(4, dtype=torch.complex128))
        self.counter = nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)
        self.nothing = nn.Parameter(torch.zeros(0, dtype=torch.float64))

    def hidden(self, ids):
        return super().hidden(ids) * self.single * self.complex.abs() + self.nothing.sum()


MODELS = [
    Toy,
    Tied,
    NeverUsed,
    Routed,
    Reentrant,
    NonReentrant,
    Sparse,
    SparseButTied,
    ChannelsLast,
    Large,
    LargeReentrant,
    MixedDtypes,
]


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    ("size", "transport", "has_many_buckets"),
    [
        (1, "auto", True),
        (2, "shared_memory", False),
        (2, "distributed", True),
        (3, "shared_memory", True),
        (3, "distributed", False),
    ],
)
def test_weights_are_one_process_s(size, transport, has_many_buckets):
    def train():
        strategy = {"transport": transport, **(ONE_PARAMETER_A_BUCKET if has_many_buckets else {})}
        return [
            [fitted(model(), loader(), strategy, max_epochs=2, accumulate_grad_batches=k) for k in (1, 2)]
            for model in MODELS
        ]

    results = run_ranks(train, size)
    for index, model in enumerate(MODELS):
        for k in (1, 2):
            oracle, optimizer = model(), None
            optimizer = oracle.configure_optimizers()
            oracle.configure_optimizers = lambda optimizer=optimizer: optimizer
            for _ in range(2):
                expected = plain(oracle, loader(11, 2 * size), accumulate=k)
            assert_all_equal([r[index][k - 1] for r in results], expected, 1e-6 if model is MixedDtypes else 1e-10)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("buckets", [{}, ONE_PARAMETER_A_BUCKET], ids=["one bucket", "many buckets"])
def test_weights_and_what_hooks_see_are_ddp_s_and_statistics_cover_all_samples(size, buckets):
    class Normalised(Toy):
        def build(self):
            self.norm = nn.BatchNorm1d(4)
            self.after_backward = []

        def hidden(self, ids):
            return self.norm(super().hidden(ids))

        def on_train_start(self):
            self.head.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.clamp_(-0.2, 0.2) is None or None)

        def on_after_backward(self):
            self.after_backward.append(self.body.weight.grad.clone())

    def train():
        ours = Normalised()
        trainer(buckets, accumulate_grad_batches=2).fit(ours, loader(12 * size, 3))

        theirs = Normalised()
        theirs.forward = theirs.loss
        wrapped, optimizer = DistributedDataParallel(theirs), theirs.configure_optimizers()
        theirs.on_train_start()
        on_whole_batches = nn.BatchNorm1d(4).double()
        for step, batch in enumerate(loader(12 * size, 3 * size)):
            on_whole_batches(Toy.hidden(theirs, batch))
            with wrapped.no_sync() if step % 2 == 0 else torch.enable_grad():
                (wrapped(batch.chunk(size)[rank()]) / 2).backward()
            theirs.on_after_backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(ours.after_backward, theirs.after_backward)
        return weights(ours), weights(theirs), ours.norm.running_var, on_whole_batches.running_var

    results = run_ranks(train, size)
    assert_all_equal([result[0] for result in results], results[0][1])
    assert_all_equal([result[2] for result in results], results[0][3])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_buckets_start_during_backward_and_only_on_the_last_batch_of_a_window(transport):
    class Watching(Toy):
        def on_train_start(self):
            self.launched = []
            self.body.weight.register_hook(self.note)

        def note(self, gradient):
            reducer = reducer_of(self.trainer)
            self.launched.append(sum(bucket.launched for bucket in reducer.buckets))
            for bucket in reducer.buckets if self.trainer.fit_loop._should_accumulate() else ():
                assert not bucket.launched

        def on_train_batch_end(self, *_):
            for bucket in reducer_of(self.trainer).buckets:
                bucket.launched = False

    def train():
        model = Watching()
        fitted(model, loader(16), {"transport": transport, **ONE_PARAMETER_A_BUCKET}, accumulate_grad_batches=2)
        return model.launched

    for launched in run_ranks(train):
        assert [count >= 2 for count in launched] == [False, True, False, True]


def test_adding_on_a_background_thread_gives_the_same_weights():
    def train():
        from lightning_lockstep.comm.shared_transport import SharedMemoryTransport

        SharedMemoryTransport.__init__.__defaults__ = (True,)
        return [fitted(model(), loader(), ONE_PARAMETER_A_BUCKET) for model in (Routed, Reentrant, Large)]

    results = run_ranks(train, 3)
    for index, model in enumerate((Routed, Reentrant, Large)):
        assert_all_equal([result[index] for result in results], plain(model(), loader(11, 6)))


def test_large_gradients_exist_once_on_a_network():
    class Looks(Large):
        def on_after_backward(self):
            (bucket,) = [b for b in reducer_of(self.trainer).buckets if b.wanted] if self.global_step else [None]
            if bucket is not None:
                self.seen.append(self.wide.weight.grad.untyped_storage().data_ptr() == bucket.sum._flat.data_ptr())

    def train():
        fitted(model := Looks(), loader(16), {"transport": "distributed", "bucket_cap_mb": 100})
        return [entry for entry in model.seen if isinstance(entry, bool)]

    assert run_ranks(train) == [[True] * 3] * 2


class KeepsGradients(Large):
    """Steers by the last step's gradient, which it has kept without a copy."""

    def on_before_optimizer_step(self, optimizer):
        earlier, self.kept = getattr(self, "kept", None), self.wide.weight.grad.flatten()
        if earlier is not None:
            self.head.bias.grad += 1e4 * (earlier - self.kept).norm()


class NeverZeroes(Large):
    def training_step(self, ids, index):
        return (
            None
            if 6 in ids and len(ids) == 2
            else {"loss": self.loss(ids[ids // 2 != 3]), "weight": sum(ids // 2 != 3)}
        )

    def optimizer_zero_grad(self, epoch, index, optimizer):
        pass


class OwnsItsGradients(Large):
    """All gradients are views of one buffer, through which they are edited."""

    def on_train_start(self):
        self.flat = torch.zeros(sum(p.numel() for p in self.parameters()), dtype=torch.float64)
        for parameter, part in zip(
            self.parameters(), self.flat.split([p.numel() for p in self.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter)

    def optimizer_zero_grad(self, epoch, index, optimizer):
        self.flat.zero_()

    def on_before_optimizer_step(self, optimizer):
        self.flat.div_(self.flat.norm())


class Growing(Toy):
    """Unfreezes a layer in epoch 1, and in epoch 2 adds one that each rank initialises differently."""

    def build(self):
        self.body.requires_grad_(False)
        self.added = nn.Identity()

    def hidden(self, ids):
        return self.added(super().hidden(ids))

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.01)

    def on_train_epoch_start(self):
        optimizer = self.trainer.optimizers[0]
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": self.body.requires_grad_().parameters(), "lr": 0.1})
        if self.current_epoch == 2:
            torch.manual_seed(self.global_rank)
            self.added = nn.Linear(4, 4).double()
            optimizer.add_param_group({"params": self.added.parameters()})


class SwapsHead(Toy):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            torch.manual_seed(self.global_rank)
            self.head = nn.Linear(4, 1).double()
            self.trainer.optimizers[0].param_groups[0]["params"] = list(self.parameters())


class Quasi(Toy):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe")


class EditsGradients(Toy):
    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad.mul_(self.body.weight.grad.norm())


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Growing, {}),
        (SwapsHead, {}),
        (Quasi, {}),
        (Toy, {"gradient_clip_val": 0.1}),
        (EditsGradients, {}),
        (KeepsGradients, {}),
        (NeverZeroes, {}),
        (OwnsItsGradients, {}),
    ],
)
def test_as_one_trainer(model, options, transport):
    results = run_ranks(lambda: fitted(model(), loader(), {"transport": transport}, max_epochs=3, **options), 3)
    assert_all_equal(results, fitted(model(), loader(11, 6), "auto", max_epochs=3, **options), 1e-8)


class Single(Toy):
    def __init__(self):
        super().__init__()
        self.float()

    def hidden(self, ids):
        return self.body(features(ids).float()).tanh()


def test_bf16_mixed():
    results = run_ranks(lambda: fitted(Single(), loader(), precision="bf16-mixed"))
    assert_all_equal(results, fitted(Single(), loader(11, 4), "auto", precision="bf16-mixed"), 5e-3)


def test_16_mixed_scalers_stay_in_step_through_an_overflow_on_one_rank_and_an_idle_rank():
    class Overflows(Single):
        def loss(self, ids):
            return super().loss(ids) * (1e30 if 6 in ids else 1)

    def train(strategy, batch_size):
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        return fitted(Overflows(), loader(9, batch_size), strategy, plugins=plugins), scaler.get_scale()

    results, (expected, scale) = run_ranks(lambda: train(None, 2)), train("auto", 4)
    assert_all_equal([result[0] for result in results], expected, 1e-3)
    assert [result[1] for result in results] == [scale, scale] == [128, 128]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_compiled_model_is_compiled_and_right_after_a_ragged_first_step(transport):
    def train():
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        model = Large()
        model.hidden = torch.compile(model.hidden, backend=backend)
        batches = [[0, 1], [2], [3, 4], [5, 6], [7, 8], [9, 10]]
        data = torch.utils.data.DataLoader(torch.arange(11), batch_sampler=batches)
        return fitted(model, data, {"transport": transport, "bucket_cap_mb": 0.5}), len(graphs)

    results = run_ranks(train)
    assert_all_equal([result[0] for result in results], plain(Large(), [range(3), range(3, 7), range(7, 11)]))
    # Only a transport that communicates during backward gains from a graph that is split at bucket edges.
    assert results[0][1] > 1 if transport == "distributed" else results[0][1] >= 1


def test_ignored_parameters_and_buffers_stay_each_rank_s_own():
    class Private(Toy):
        _ddp_params_and_buffers_to_ignore = ("head.bias", "own")

        def build(self):
            self.register_buffer("own", torch.tensor(float(rank())))
            self.register_buffer("common", torch.tensor([rank() == 0]))
            nn.init.constant_(self.head.bias, rank())
            nn.init.constant_(self.body.bias, rank())

    def train():
        model = Private()
        fitted(model, loader(8))
        return model.state_dict()

    first, second = run_ranks(train)
    assert {name for name in first if not torch.equal(first[name], second[name])} == {"head.bias", "own"}


def test_unused_parameters_are_named_once_and_keep_no_gradient():
    def train():
        model, run = NeverUsed(), trainer(max_epochs=2)
        with notices() as texts:
            run.fit(model, loader())
        return run.strategy.unused_parameter_names, texts, model.spare.weight.grad

    first, second = run_ranks(train)
    assert first[0] == second[0] == ["spare.weight", "spare.bias"]
    assert ["spare.weight, spare.bias" in text for text in first[1]] == [True]
    assert second[1] == []
    assert first[2] is None


def test_unused_parameters_can_be_an_error():
    for outcome in try_ranks(lambda: fitted(NeverUsed(), loader(), {"unused_parameters": "raise"})):
        assert "spare.weight" in outcome.error


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda r: nn.Embedding(5 + r, 2), "'extra.weight' has shape (5, 2) on rank 0 and (6, 2) on rank 1"),
        (lambda r: nn.Linear(2, 2, bias=bool(r)), "'extra.bias' has shape (2,) on rank 1 and is missing on rank 0"),
        (lambda r: nn.BatchNorm1d(2 + r, affine=False), "Buffer 'extra.running_mean' has shape (2,) on rank 0"),
    ],
)
def test_models_that_differ_are_refused(build, message):
    def train():
        model = Toy()
        model.extra = build(rank())
        fitted(model, loader())

    for outcome in try_ranks(train):
        assert message in outcome.error
