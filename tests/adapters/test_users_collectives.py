"""Programs that communicate for themselves, and finish under ddp."""

import json
import threading
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import SpikeDetection

from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, plain, rank, trainer, weights


@pytest.mark.parametrize("size", [2, 3])
def test_the_strategys_barrier_and_broadcast_meet_torchs(size):
    class Model(Toy):
        def setup(self, stage):
            self.on_train_batch_end()

        def on_train_batch_end(self, *_):
            strategy, box = self.trainer.strategy, [None]
            if self.global_rank == 0:
                strategy.barrier()
                box = [strategy.broadcast(lambda: "sent")]
            else:
                dist.barrier()
                dist.broadcast_object_list(box)
            self.got = box[0]()

    def work():
        trainer().fit(model := Model(), loader(7))
        return model.got

    assert run_ranks(work, size) == ["sent"] * size


def test_a_rank_that_waits_for_another_ranks_thread_gets_a_notice_and_goes_on():
    class Model(Toy):
        def on_train_start(self):
            self.group = dist.new_group()

        def upload(self):
            time.sleep(5)
            dist.broadcast(torch.ones(1), 0, group=self.group)

        def on_train_epoch_end(self):
            if self.global_rank == 0:
                threading.Thread(target=self.upload, daemon=True).start()
            else:
                dist.broadcast(torch.zeros(1), 0, group=self.group)

    first, second = try_ranks(lambda: fitted(Model(), loader(8)))
    assert_all_equal([first.value, second.value], plain(Toy(), [range(4), range(4, 8)]))
    assert first.output.count("only another thread can free them") == 1
    assert "rank 1: waiting in torch.distributed.broadcast" in first.output and "in upload" in first.output


def test_a_thread_is_no_excuse_for_a_collective_on_the_default_group():
    class Model(Toy):
        def on_train_epoch_end(self):
            threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
            if self.global_rank:
                dist.all_reduce(torch.zeros(1))

    for outcome in try_ranks(lambda: fitted(Model(), loader(8)), timeout_s=60):
        assert "parted ways" in outcome.error and "is_global_zero" in outcome.error


def test_loops_that_differ_get_advice_about_the_trainers_arguments():
    for outcome in try_ranks(lambda: fitted(Toy(), loader(), max_steps=1 + rank())):
        assert "same Trainer arguments" in outcome.error and "is_global_zero" not in outcome.error


class GathersAtEpochEnd(Toy):
    def validation_step(self, ids, index):
        self.seen.append(ids)

    def on_validation_epoch_end(self):
        mine = torch.cat(self.seen)
        dist.all_gather(everyone := [torch.empty_like(mine) for _ in range(self.trainer.world_size)], mine)
        self.everyone = torch.cat(everyone).unique().tolist()


def test_torchs_all_gather_of_unequal_lists_names_a_fix_that_works():
    def validate(strategy):
        trainer(strategy).validate(model := GathersAtEpochEnd(), loader(11), verbose=False)
        return model.everyone

    for outcome in try_ranks(lambda: validate({}), 3):
        assert "(4,) on rank 0" in outcome.error and "gather(outputs)" in outcome.error and '"pad"' in outcome.error
    assert run_ranks(lambda: validate({"last_batch": "pad"}), 3) == [list(range(11))] * 3


@pytest.mark.parametrize("warmup", [1, 100])
def test_spike_detection_gets_to_see_a_nan_that_never_reaches_the_weights(tmp_path, warmup):
    class Model(Toy):
        def training_step(self, ids, index):
            return self.loss(ids) * (torch.nan if (index, self.global_rank) == (3, 1) else 1)

    def work():
        watch = SpikeDetection(window=2, warmup=warmup, atol=1e9, exclude_batches_path=tmp_path / "bad.json")
        with pytest.raises(RuntimeError) as raised:
            trainer(callbacks=[watch]).fit(model := Model(), loader(24))
        return weights(model), raised.typename

    by_rank = run_ranks(work)
    assert_all_equal([found for found, _ in by_rank], plain(Toy(), torch.arange(12).split(4)))
    assert by_rank[0][1] == ("TrainingSpikeException" if warmup == 1 else "NonFiniteGradientError")
    assert warmup > 1 or json.loads((tmp_path / "bad.json").read_text()) == [2, 3]


@pytest.mark.parametrize("batch_size", [int, torch.as_tensor, lambda count: None], ids=["int", "tensor", "none"])
def test_a_rank_whose_labels_are_all_ignored_does_not_spoil_the_logged_loss(batch_size):
    class Model(Toy):
        def training_step(self, ids, index):
            counted = ids % 4 < 2
            loss = self.errors(ids)[counted].mean()
            self.log("loss", loss, on_step=True, on_epoch=True, batch_size=batch_size(counted.sum()))
            return {"loss": loss, "weight": counted.sum()}

    def logged(strategy, size):
        (run := trainer(strategy)).fit(Model(), loader(12, size))
        return {name: value.item() for name, value in run.callback_metrics.items()}

    assert run_ranks(lambda: logged({}, 2)) == [pytest.approx(logged("auto", 4))] * 2
