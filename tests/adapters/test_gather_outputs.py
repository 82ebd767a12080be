"""`gather` between batches, against what the same hooks hold in one process."""

from collections import defaultdict

import pytest
import torch

from lightning_lockstep import LockstepError, gather
from tests.ranks import run_ranks
from tests.toys import Toy, loader, notices, rank, stands_in, trainer


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_lists(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def joined(tensors):
    return torch.cat(tensors) if tensors else torch.empty(0)


class Keeper(Toy):
    """With `communicates`, a rank without samples stands in for evaluation too."""

    def __init__(self, communicates=False, is_padded=False):
        super().__init__()
        self.is_padded = is_padded
        self.communicates, self.kept, self.never_cleared = communicates, defaultdict(list), []

    def keep(self, stage, ids):
        self.kept[stage].append(ids)
        if not stands_in(self):
            self.kept[stage, "own"].append(ids)

    def training_step(self, ids, index):
        self.keep("training", ids)
        return self.loss(ids)

    def validation_step(self, ids, index, dataloader_idx=0):
        if self.communicates:
            gather(ids)
        self.keep("validation", ids)
        self.never_cleared.append(ids)

    def forms(self, stage):
        batches = self.kept.pop(stage, [])
        found = {
            "list": gather(batches),
            "without stand-ins": gather(self.kept.pop((stage, "own"), [])),
            "nests": gather([{"ids": [ids, -ids.numpy()], "names": [f"s{i}" for i in ids]} for ids in batches]),
            "nest of lists": gather({"ids": batches, "pair": (joined(batches), -joined(batches))}),
            "concatenated": gather(joined(batches)),
            "samples": gather(joined(batches).tolist()),
            "with single values": joined([each[0] for each in gather([(ids, ids.sum()) for ids in batches])]),
        }
        if not self.is_padded:
            found["three rows a sample"] = gather(joined(batches).repeat_interleave(3))
            found["any rows"] = joined(gather([ids[ids % 3 > 0] for ids in batches]))
            found["sum of sums"] = gather(joined([ids.sum()[None] for ids in batches])).sum()
        self.seen.append(as_lists(found))

    def on_validation_epoch_end(self):
        self.forms("validation")

    def on_train_epoch_end(self):
        self.forms("training")

    def on_fit_end(self):
        self.seen.append(as_lists(gather(self.never_cleared)))


class ByLoader(Keeper):
    def validation_step(self, ids, index, dataloader_idx=0):
        super().validation_step(ids, index)
        self.kept[dataloader_idx].append(ids)

    def on_validation_epoch_end(self):
        lists = [self.kept.pop(index, []) for index in range(3)]
        by_key = gather({index: batches for index, batches in enumerate(lists) if batches})
        found = [gather(lists), by_key, list(map(gather, lists)), [gather(joined(batches)) for batches in lists]]
        self.seen.append(as_lists(found))
        self.seen.append(as_lists(gather(self.kept.pop("validation", []))))


# The samples of training and of each validation loader.
SCENARIOS = {
    "ragged": (Keeper, 17, [11], {}),
    "stand-ins": (Keeper, 13, [15], {}),
    "stand-ins in validation": (lambda: Keeper(True), 15, [13], {}),
    "empty lists": (Keeper, 2, [1], {}),
    "padded": (lambda: Keeper(is_padded=True), 17, [7], {"last_batch": "pad"}),
    "batch sizes by rank": (Keeper, 15, [11], {}),
    "several loaders": (ByLoader, 6, [11, 1, 14], {}),
    "several loaders and stand-ins": (lambda: ByLoader(True), 6, [11, 1, 14], {}),
}


def seen(build, samples, validation, strategy, batch_size):
    fitter = trainer(strategy, max_epochs=2, num_sanity_val_steps=1)
    fitter.fit(model := build(), loader(samples, batch_size), [loader(count, batch_size) for count in validation])
    return model.seen


@pytest.fixture(scope="module")
def results():
    def work():
        found = {}
        for name, (*what, strategy) in SCENARIOS.items():
            with notices() as told:
                on_ranks = seen(*what, strategy, rank() + 1 if "by rank" in name else 2)
            found[name] = on_ranks, told, None if rank() else seen(*what, "auto", 6)
        return found

    return run_ranks(work, 3)


@pytest.mark.parametrize("name", SCENARIOS)
def test_hooks_get_one_processs_outputs(results, name):
    _, told, expected = results[0][name]
    assert [found[name][0] for found in results] == [expected] * 3
    assert ["leaves them in the others" in text for text in told if "gather" in text] == [True] * (name == "padded")


def test_outputs_that_fit_two_loaders_need_an_index():
    class Model(ByLoader):
        def on_validation_epoch_end(self):
            with pytest.raises(LockstepError, match="fits several loaders"):
                gather(self.kept[0])
            with pytest.raises(LockstepError, match="no batch of such a loader"):
                gather(self.kept[0], dataloader_idx=2)
            self.seen = [joined(gather(self.kept[index], dataloader_idx=index)).tolist() for index in range(2)]

    def work():
        trainer().validate(model := Model(communicates=True), [loader(6), loader(8)], verbose=False)
        return model.seen

    assert run_ranks(work) == [[list(range(6)), list(range(8))]] * 2


def test_entries_that_fit_no_batches_are_all_kept_with_a_notice():
    class Model(Toy):
        def predict_step(self, ids, index):
            return torch.zeros(len(ids), 1 + rank())

        def on_predict_epoch_end(self):
            with pytest.raises(LockstepError, match="x has none: it is of type int"):
                gather(3)
            with pytest.raises(LockstepError, match="x is list on rank 0, Tensor on rank 1"):
                gather(torch.ones(1) if rank() else [1])
            widths = [each.shape[1] for each in gather(self.trainer.predict_loop.predictions)]
            self.seen = widths, gather(["a", "b", "c"][: 3 - 2 * rank()]), gather(torch.arange(2 + rank())).tolist()

    def work():
        with notices() as told:
            trainer().predict(model := Model(), loader(8))
        return model.seen, told

    (first, told), (second, _) = run_ranks(work)
    assert first == second == ([1, 2, 1, 2], ["a", "a", "b", "c"], [0, 1, 0, 1, 2])
    assert len(told) == 1 and "gather got [3, 1] entries" in told[0]
