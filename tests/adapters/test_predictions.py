"""Writers on ranks without samples, and predictions that are too large to copy."""

import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter

from lightning_lockstep.comm.bulk import gather_lists
from lightning_lockstep.metrics.empty_batches import empty_batch
from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Toy, loader, rank, trainer


def test_a_writer_can_concatenate_on_a_rank_without_samples_and_writes_each_sample_once():
    class Model(Toy):
        def predict_step(self, ids, index, dataloader_idx=0):
            return {"ids": ids, "names": list(map(str, ids.tolist())), "twice": ids.repeat(2), "of": dataloader_idx}

    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.written = []
            for batches, batch_indices in zip(predictions, indices, strict=True):
                ids, twice = (torch.cat([batch[key] for batch in batches]).tolist() for key in ("ids", "twice"))
                assert [batch["ids"].tolist() for batch in batches] == batch_indices
                assert [int(name) for batch in batches for name in batch["names"]] == ids
                assert sorted(twice) == sorted(ids * 2)
                self.written.append(ids)
            trainer.strategy.barrier()

    def predict(**options):
        writer = Writer("epoch")
        returned = trainer(callbacks=writer).predict(Model(), [loader(7), loader(1), loader(2)], **options)
        return writer.written, returned and [[batch["ids"].tolist() for batch in batches] for batches in returned[1:]]

    written = [[[0, 1, 6], [0], [0]], [[2, 3], [], [1]], [[4, 5], [], []]]
    results = run_ranks(lambda: (predict(), predict(return_predictions=False)), 3)
    assert results == [((own, [[[0]], [[0], [1]]]), (own, None)) for own in written]


@pytest.mark.parametrize(
    ("prediction", "rows", "has_one_sample", "expected"),
    [
        (torch.ones(3, 5), 3, False, torch.ones(0, 5)),
        (torch.ones(5, 3), 3, False, torch.ones(5, 0)),
        ((np.ones(3), torch.ones(7, 4)), 3, False, (np.ones(0), torch.ones(0, 4))),
        ([{"boxes": torch.ones(7, 4)}] * 3, 3, False, []),
        ({"scores": torch.ones(1), "words": ["a", "b"]}, 1, True, {"scores": torch.ones(0), "words": []}),
        ({"scores": torch.ones(1), "loader": 2}, 1, False, {"scores": torch.ones(0), "loader": 2}),
        ({"scores": torch.ones(1), "id": 2}, 1, True, None),
        (torch.tensor(0.5), 3, False, None),
    ],
)
def test_an_empty_batch_holds_nothing_of_a_sample(prediction, rows, has_one_sample, expected):
    assert repr(empty_batch(prediction, rows, has_one_sample)) == repr(expected)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_long_lists_arrive_whole_and_are_held_once(transport):
    pair = namedtuple("pair", "number tensor")

    def items_of(source):
        large = torch.arange(3_000_000.0) + source
        awkward = [
            None,
            [],
            torch.ones(0, 3),
            large[:6000].view(3, 5, -1).permute(2, 0, 1).bfloat16(),
            large[::1000],
            "x" * 70_000,
        ]
        arrays = [large, np.asfortranarray(large.numpy().reshape(1000, -1))]
        return [[*awkward, *arrays], [], [pair(number, torch.tensor([number])) for number in range(300)]][source]

    def work():
        (run := trainer({"transport": transport})).predict(Predicts(), loader(1))
        mine = items_of(rank())
        tracemalloc.start()
        everyone = gather_lists(run.strategy._peers.agreement, "test", mine)
        held_bytes, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes - held_bytes < 10 << 20
        assert all(a is b for a, b in zip(everyone[rank()], mine, strict=True))
        for source, items in enumerate(everyone):
            for item, expected in zip(items, items_of(source), strict=True):
                if isinstance(expected, str):
                    assert item == expected
                else:
                    torch.testing.assert_close(item, expected, rtol=0, atol=0)

    class Predicts(Toy):
        def predict_step(self, ids, index):
            return ids

    run_ranks(work, 3)
