"""An error in backward that the user's code catches."""

from contextlib import nullcontext, suppress

import pytest
import torch

from tests.fabric.loops import Net, launched, set_up
from tests.ranks import run_ranks, try_ranks
from tests.toys import ONE_PARAMETER_A_BUCKET, TRANSPORTS, Toy, assert_all_equal, fitted, loader, plain, rank

CAUSE = "Rank 1 went on after its backward had raised OutOfMemoryError: no room"


def no_room(*_):
    raise torch.OutOfMemoryError("no room")


class Catches(Toy):
    """In the third batch, each rank fails at its entry of `places`. The head's gradients come before "hidden"."""

    def __init__(self, places, syncs=True):
        super().__init__()
        self.automatic_optimization, self.places, self.syncs, self.place = False, places, syncs, None

    def hidden(self, ids):
        hidden = super().hidden(ids)
        if self.place == "hidden":
            hidden.register_hook(no_room)
        return hidden

    def on_before_backward(self, loss):
        if self.place == "hook":
            no_room()

    def training_step(self, ids, index):
        self.place = self.places[rank()] if index == 2 else None
        self.optimizers().zero_grad()
        try:
            with nullcontext() if self.syncs else self.trainer.strategy.block_backward_sync():
                self.manual_backward(self.loss(ids))
        except torch.OutOfMemoryError:
            return
        self.optimizers().step()


@pytest.mark.parametrize(
    ("places", "syncs", "transport"),
    [
        ((None, "hidden"), True, "shared_memory"),
        ((None, "hidden"), True, "distributed"),
        ((None, "hidden"), False, "shared_memory"),
        ((None, "hook"), True, "shared_memory"),
    ],
)
def test_all_ranks_stop_with_the_error_that_one_has_caught(places, syncs, transport):
    strategy = {"transport": transport, **ONE_PARAMETER_A_BUCKET}
    for outcome in try_ranks(lambda: fitted(Catches(places, syncs), loader(20), strategy)):
        assert outcome.error.strip().endswith(CAUSE)
        assert "is_global_zero" not in outcome.error


def test_ranks_that_fail_with_different_buckets_in_flight_stop():
    for outcome in try_ranks(lambda: fitted(Catches(("hook", "hidden")), loader(20), ONE_PARAMETER_A_BUCKET)):
        assert outcome.error.strip().endswith("its backward had raised OutOfMemoryError: no room")


def test_a_fabric_loop_that_goes_on_to_the_next_batch_stops_too():
    def work():
        fabric = launched()
        model, optimizer = set_up(fabric, Net())
        for ids in fabric.setup_dataloaders(loader(20)):
            errors = model(ids)
            if 10 in ids:
                errors.register_hook(no_room)
            with suppress(torch.OutOfMemoryError):
                fabric.backward(errors.mean())
                optimizer.step()

    for outcome in try_ranks(work):
        assert outcome.error.strip().endswith(CAUSE)


def test_a_batch_that_fails_on_all_ranks_is_skipped_as_in_one_process():
    def work():
        strategies = [{"transport": transport, **ONE_PARAMETER_A_BUCKET} for transport in TRANSPORTS]
        return [fitted(Catches(["hidden"] * 3), loader(29), strategy) for strategy in strategies]

    batches = [batch for index, batch in enumerate(loader(29, 6)) if index != 2]
    for by_rank in zip(*run_ranks(work, 3), strict=True):
        assert_all_equal(by_rank, plain(Toy(), batches))
