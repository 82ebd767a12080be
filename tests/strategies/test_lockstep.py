"""The strategy's surface: options, messages, and what it leaves behind."""

import copy
import inspect
import pickle
import sys
import threading

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lightning_lockstep import LockstepError, LockstepStrategy, LockstepWarning
from lightning_lockstep.adapters import options
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, plain, rank, trainer, weights


def test_the_name_is_registered_and_ddp_s_is_untouched():
    ours, theirs = (L.Trainer(accelerator="cpu", devices=2, strategy=name).strategy for name in ("lockstep", "ddp"))
    assert isinstance(ours, LockstepStrategy) and isinstance(ours, DDPStrategy)
    assert type(theirs) is DDPStrategy


def test_every_argument_of_ddp_is_accounted_for():
    ours = list(inspect.signature(LockstepStrategy).parameters)
    theirs = list(inspect.signature(DDPStrategy).parameters)[:-1]
    assert ours[: len(theirs)] == theirs
    known = {*options._HONOURED, *options._NEEDLESS, *options._REFUSED}
    assert set(inspect.signature(DistributedDataParallel).parameters) <= known


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"transport": "shm"}, "transport='shm' is not valid: use one of 'auto', 'shared_memory', 'distributed'."),
        ({"split_batches": "yes"}, "split_batches='yes' is not valid"),
        ({"shard_optimizer": 1}, "shard_optimizer=1 is not valid"),
        ({"init_method": "udp://x"}, "init_method='udp://x' is not valid"),
        ({"start_method": "thread"}, "thread"),
        ({"bucket_cap_mb": -1}, "bucket_cap_mb=-1 is not valid"),
        ({"timeout": 30}, "timeout=30 is not valid"),
        ({"device_ids": [0]}, "cannot honour `device_ids`"),
        ({"split_batch": True}, "did you mean `split_batches`?"),
        ({"ddp_comm_state": object()}, "without a ddp_comm_hook"),
    ],
)
def test_a_bad_option_gets_one_sentence(given, message):
    with pytest.raises(LockstepError) as raised:
        LockstepStrategy(**given)
    assert message in str(raised.value)


def test_an_averaging_period_without_local_sgd_is_not_dropped_in_silence():
    with pytest.warns(LockstepWarning, match="model_averaging_period=4 has no effect"):
        LockstepStrategy(model_averaging_period=4)


def test_one_line_gives_ranks_transport_and_global_batch_size():
    def fit():
        import logging

        logging.getLogger("lightning.pytorch").addHandler(logging.StreamHandler(sys.stdout))
        fitted(Toy(), loader(), {"find_unused_parameters": True, "static_graph": True}, max_epochs=2)

    first, second, _ = try_ranks(fit, 3)
    assert "Lockstep: 3 ranks, transport shared memory, global batch size 6 (2 a rank)." in first.output
    assert "Lockstep:" not in second.output


@pytest.mark.parametrize(
    ("given", "same"), [({}, True), ({"broadcast_buffers": False}, False), ({"forward_sync_buffers": False}, False)]
)
def test_buffer_sync_can_be_turned_off(given, same):
    class Counts(Toy):
        def build(self):
            self.register_buffer("total", torch.zeros(()))

        def loss(self, ids):
            self.total = self.total + ids.sum()
            return super().loss(ids)

    def fit():
        model = Counts()
        fitted(model, loader(8), given)
        return model.total.item()

    assert run_ranks(fit) == [10, 10 if same else 18]


def test_buffers_that_appear_during_the_fit_are_synced_and_cost_an_exchange_only_then():
    class Late(Toy):
        def on_fit_start(self):
            link, self.exchanges = self.trainer.strategy._peers.agreement._link, []
            link.all_gather = lambda *args: self.exchanges.append(args[0]) or type(link).all_gather(link, *args)

        def training_step(self, ids, index):
            self.seen.append(("syncing buffers" in self.exchanges, [int(buffer) for buffer in self.buffers()]))
            self.exchanges.clear()
            if self.global_step == 1:
                self.register_buffer("late", torch.tensor(rank()))
            return self.loss(ids)

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.added = torch.nn.Module()
                self.added.register_buffer("later", torch.tensor(7 + rank()))

    def fit():
        model = Late()
        fitted(model, loader(12), max_epochs=2)
        return model.seen[1:]

    assert run_ranks(fit) == [[(False, []), (True, [0]), (True, [0, 7]), *[(False, [0, 7])] * 2]] * 2


def test_a_compiled_module_with_logs_metrics_and_sync_batch_norm():
    class Model(Complete):
        def training_step(self, ids, index):
            self.total(ids.double())
            return self.loss(ids)

        def hidden(self, ids):
            return self.norm(super().hidden(ids))

        def on_train_batch_end(self, *_):
            self.log("total", self.total)

    results = run_ranks(lambda: fitted(torch.compile(Model(), backend="aot_eager"), loader(), sync_batchnorm=True))
    assert_all_equal(results, fitted(Model(), loader(11, 4), "auto"), 1e-8)


def test_rank_0_s_weights_are_everyone_s():
    def fit():
        model = Toy()
        model.body.weight.data += rank()
        return fitted(model, loader())

    assert_all_equal(run_ranks(fit), plain(Toy(), loader(11, 4)))


class Complete(Toy):
    def build(self):
        self.norm, self.total = torch.nn.BatchNorm1d(4), torchmetrics.SumMetric()

    def test_step(self, ids, index):
        self.log("loss", self.loss(ids))

    def on_train_batch_end(self, *_):
        assert self.trainer.model is self
        assert b"lightning_lockstep" not in pickle.dumps(copy.deepcopy(self))


def test_fit_test_and_fit_again_leave_nothing_behind():
    def owners(run, model):
        loops = (run.fit_loop, run.fit_loop.epoch_loop, run.test_loop, run.fit_loop.epoch_loop._results)
        return [run, run.strategy, run._logger_connector, run._data_connector, *loops, *model.modules()]

    def work():
        threads, model, run = set(threading.enumerate()), Complete(), trainer(sync_batchnorm=True)
        run.fit(model, loader())
        (tested,) = run.test(model, loader(), verbose=False)
        run.fit_loop.max_epochs = 2
        run.fit(model, loader())

        patched = [
            n
            for o in owners(run, model)
            for n, v in vars(o).items()
            if "lightning_lockstep.adapters.patches" in repr(type(v))
        ]
        assert patched == []
        assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
        assert not run.optimizers[0]._optimizer_step_pre_hooks and not run.optimizers[0]._optimizer_step_post_hooks
        assert run.strategy.all_gather(torch.tensor(rank())).tolist() == [0, 1]

        run.strategy.close()
        assert not torch.distributed.is_initialized()
        assert set(threading.enumerate()) == threads
        with open("/proc/self/maps") as maps:
            assert [line for line in maps if "/memfd:lockstep-segment" in line] == []
        for collective in (run.strategy.reduce, run.strategy.broadcast, run.strategy.barrier, model.all_gather):
            with pytest.raises(LockstepError, match="the others are gone"):
                collective(torch.ones(()))
        assert run.log_dir == run.default_root_dir
        return weights(model), tested

    oracle, run = Complete(), trainer("auto")
    run.fit(oracle, loader(11, 4))
    (tested,) = run.test(oracle, loader(11, 4), verbose=False)
    run.fit_loop.max_epochs = 2
    run.fit(oracle, loader(11, 4))
    results = run_ranks(work)
    assert_all_equal([result[0] for result in results], weights(oracle))
    assert results[1][1] == pytest.approx(tested)


@pytest.mark.parametrize("strategy", ["lockstep", "lockstep_dp"])
def test_weights_left_on_the_meta_device_do_not_hide_an_early_error(strategy):
    class Unfilled(Toy):
        def setup(self, stage):
            self.table = torch.nn.Embedding(3, 2, device="meta")
            raise KeyError("no such data")

    def work():
        with pytest.raises(KeyError, match="no such data"):
            L.Trainer(accelerator="cpu", devices=1, strategy=strategy, logger=False).fit(Unfilled(), loader(11, 4))

    run_ranks(work, 1)
