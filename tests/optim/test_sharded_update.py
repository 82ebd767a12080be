"""The sharded update must be indistinguishable from the plain one."""

import copy
import errno
import os

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_lockstep.optim.sharded_update import ELEMENT_WISE
from lightning_lockstep.optim.shards import partition
from tests.gradients.test_reducer import ChannelsLast, Growing, Large, Routed
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, rank, trainer, weights

SHARDED = [{}, {"shard_optimizer": True, "transport": "distributed"}]
IDS = ["in shared memory", "by reduce-scatter"]


class Adam(Large):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def state_bytes(run):
    """The optimizer state that this rank holds, or None while the update is not sharded."""
    plan = run.strategy._run.engine.replica.updates[0].sharded._plan
    return plan and plan.state.size_bytes()


def outcome(model, strategy, **options):
    """The weights, the optimizer's state, and how much of that this rank held in the last step."""
    held = []
    run = trainer(strategy, max_epochs=3, **options)
    if strategy.get("shard_optimizer") is not False:
        model.on_train_end = lambda: held.append(state_bytes(run))
    run.fit(model, loader())
    assert type(run.optimizers[0].state).__name__ == "defaultdict"
    return weights(model), run.optimizers[0].state_dict()["state"], held


def assert_same_as_unsharded(make, strategy, **options):
    ours = outcome(make(), strategy, **options)
    theirs = outcome(make(), {**strategy, "shard_optimizer": False}, **options)
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=0, atol=1e-11)
    assert ours[2][0], "it was not sharded"
    return ours[0]


@pytest.mark.parametrize("strategy", SHARDED, ids=IDS)
def test_every_element_wise_optimizer(strategy):
    variants = [(kind, {}) for kind in ELEMENT_WISE if kind is not torch.optim.SGD]
    variants += [(torch.optim.SGD, {"momentum": 0.9, "nesterov": True}), (torch.optim.AdamW, {"fused": True})]
    variants += [
        (torch.optim.Adam, {"amsgrad": True, "foreach": True}),
        (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    ]

    def train():
        results = []
        for kind, settings in variants:

            class Model(Large):
                def build(self):
                    super().build()
                    self.scale = torch.nn.Parameter(torch.tensor(1.0))

                def loss(self, ids):
                    return super().loss(ids) * self.scale

                def configure_optimizers(self, kind=kind, settings=settings):
                    first, *rest = self.parameters()
                    return kind([{"params": [first], "lr": 0.002}, {"params": rest}], lr=0.001, **settings)

            results.append(assert_same_as_unsharded(Model, strategy))
        return torch.stack(results)

    first, *others = run_ranks(train, 3)
    assert all(torch.equal(first, other) for other in others)


class Scheduled(Adam):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.steps_seen_by_hook = []
        optimizer.register_step_post_hook(lambda o, *_: self.steps_seen_by_hook.append(o.param_groups[0]["lr"]))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Meddling(Adam):
    """Edits weights, gradients and optimizer state in place, and swaps a weight's memory."""

    def on_before_optimizer_step(self, optimizer):
        self.wide.weight.grad.mul_(self.narrow.weight.grad.norm())
        if self.global_step == 2:
            optimizer.state[self.wide.weight]["exp_avg"].data.mul_(0.5)
            optimizer.state[self.head.bias]["note"] = 7
        if self.global_step == 4:
            del optimizer.state[self.narrow.weight]

    def on_train_batch_end(self, *_):
        self.narrow.weight.data.mul_(0.99).add_(self.wide.weight.grad.sum())
        if self.global_step == 3:
            self.wide.weight.data = self.wide.weight.data.clone()
        if self.global_step == 5:
            optimizer = self.trainer.optimizers[0]
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


class RoutedAdam(Routed):
    configure_optimizers = Adam.configure_optimizers


@pytest.mark.parametrize("strategy", SHARDED, ids=IDS)
def test_nobody_can_tell(strategy):
    def train():
        results = [
            assert_same_as_unsharded(model, strategy)
            for model in (Scheduled, Meddling, RoutedAdam, Growing, ChannelsLast)
        ]
        return torch.cat([*results, assert_same_as_unsharded(Adam, strategy, gradient_clip_val=0.01)])

    first, second = run_ranks(train)
    assert torch.equal(first, second)


@pytest.mark.parametrize("strategy", SHARDED, ids=IDS)
def test_each_rank_holds_its_share_of_the_state(strategy):
    whole = 2 * sum(parameter.nbytes for parameter in Adam().parameters())
    for held in run_ranks(lambda: outcome(Adam(), strategy)[2][0], 3):
        assert held == pytest.approx(whole / 3, rel=0.05)


@pytest.mark.parametrize("counts", [[5] * 2000, [48000, 10080, 2400, 840, 150, 120, 84, 16, 10, 6], [7, 100003]])
@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_partition_covers_every_element_once_and_evenly(counts, size):
    runs = partition(counts, size, split_all=False)
    for count, parts in zip(counts, runs, strict=True):
        assert [start for _, start, _ in parts] == [0, *(stop for _, _, stop in parts[:-1])]
        assert parts[-1][2] == count
    loads = [sum(stop - start for parts in runs for owner, start, stop in parts if owner == r) for r in range(size)]
    assert max(loads) <= 1.05 * sum(counts) / size


def test_one_rank_can_read_the_whole_state_alone():
    class Reads(Adam):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1:
                self.read = copy.deepcopy(self.optimizers().state_dict()["state"])

    def train():
        model = Reads()
        return outcome(model, {})[1], getattr(model, "read", None)

    first, second = run_ranks(train)
    torch.testing.assert_close(second[1], first[0], rtol=0, atol=0)


class Fails(Adam):
    def training_step(self, ids, index):
        if (self.global_rank, index) == (1, 2):
            raise ValueError("bad sample")
        return self.loss(ids)


def test_a_checkpoint_after_another_rank_s_exception_is_whole(tmp_path):
    outcomes = try_ranks(
        lambda: fitted(Fails(), loader(), enable_checkpointing=True, callbacks=[OnExceptionCheckpoint(tmp_path)])
    )
    assert "bad sample" in outcomes[0].error
    run = trainer("auto", max_steps=2)
    run.fit(Adam(), loader(11, 4))
    saved = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)
    torch.testing.assert_close(saved["optimizer_states"][0]["state"], run.optimizers[0].state_dict()["state"])


def test_a_checkpoint_that_cannot_be_whole_is_refused(tmp_path):
    callbacks = [OnExceptionCheckpoint(tmp_path)]
    outcomes = try_ranks(lambda: fitted(Fails(), loader(), SHARDED[1], enable_checkpointing=True, callbacks=callbacks))
    assert "bad sample" in outcomes[0].error
    assert "was not written, since the optimizer is sharded" in outcomes[0].output
    assert not list(tmp_path.iterdir())


def test_an_optimizer_that_is_not_element_wise_is_left_alone_or_refused():
    class Factored(Toy):
        def configure_optimizers(self):
            return torch.optim.Adafactor(self.parameters())

    assert_all_equal(run_ranks(lambda: fitted(Factored(), loader())), fitted(Factored(), loader(11, 4), "auto"))
    for failed in try_ranks(lambda: fitted(Factored(), loader(), {"shard_optimizer": True})):
        assert "Adafactor is not one of the element-wise optimizers" in failed.error


@pytest.mark.parametrize("room", [0, 1, 2, 3, 5])
def test_a_lack_of_shared_memory_means_a_fallback_with_a_message(room):
    def train():
        reserve, granted = os.posix_fallocate, iter(range(room))

        def scarce(*args):
            if next(granted, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            reserve(*args)

        os.posix_fallocate = scarce
        with notices() as texts:
            result = fitted(Adam(), loader())
        assert rank() or any("MiB of shared memory" in text for text in texts)
        return result

    assert_all_equal(run_ranks(train), fitted(Adam(), loader(11, 4), "auto"), 1e-8)


def test_resetting_the_state_again_and_again_takes_no_more_shared_memory():
    class Resets(Adam):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].state.clear()

        def on_train_epoch_end(self):
            with open("/proc/self/maps") as maps:
                self.segments.append(sum("/memfd:lockstep-segment" in line for line in maps))

    def train():
        model = Resets()
        model.segments = []
        return fitted(model, loader(), max_epochs=4), model.segments

    results, oracle = run_ranks(train), Resets()
    oracle.segments = []
    for _, segments in results:  # the watchdog can hold an old one for as long as it looks at the stack
        assert 0 < min(segments[-2:]) <= segments[0]
    assert_all_equal([result for result, _ in results], fitted(oracle, loader(11, 4), "auto", max_epochs=4), 1e-8)
