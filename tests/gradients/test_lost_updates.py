"""The warnings about buffers whose updates on other ranks are thrown away."""

import torch
from torch import nn

from tests.ranks import run_ranks
from tests.toys import Toy, fitted, loader, notices, stands_in


class Buffers(Toy):
    """All but `codebook` are as equal as they should be. From `start` on, that one follows the rank's samples."""

    def __init__(self, size=2, start=0, through_data=False):
        super().__init__()
        self.start, self.through_data = start, through_data
        self.register_buffer("codebook", torch.zeros(size))
        self.register_buffer("not_a_number", torch.tensor([torch.nan]))
        self.register_buffer("steps", torch.tensor(0))

    def training_step(self, ids, index):
        self.steps += 1 + stands_in(self)
        if self.global_step >= self.start:
            (self.codebook.data if self.through_data else self.codebook)[-1] += ids.sum()
        return self.loss(ids)


class Norm(Toy):
    def __init__(self, training=True, **options):
        super().__init__()
        self.norms = nn.Sequential(*(nn.BatchNorm1d(4, **options) for _ in range(2))).double().train(training)

    def hidden(self, ids):
        return self.norms(super().hidden(ids))


def told(model, count, strategy=None, **options):
    with notices() as texts:
        fitted(model, loader(count), strategy, **options)
    return texts


def test_a_buffer_is_named_once_and_only_if_an_update_was_lost():
    def work():
        large = 1 << 19  # too large for the record, so it is broadcast as on a GPU
        losing = [Buffers(), Buffers(start=5, through_data=True), Buffers(large, through_data=True), Buffers(large, 5)]
        ignored = Buffers()
        ignored._ddp_params_and_buffers_to_ignore = ["codebook"]
        quiet = [Buffers(start=99), Buffers(large, start=99), ignored]
        return [told(losing[0], 6, max_epochs=5), *(told(m, 43) for m in losing[1:])], [told(m, 13) for m in quiet]

    (losing, quiet), *others = run_ranks(work, 3)
    assert [["the buffer 'codebook'." in text for text in texts] for texts in losing] == [[True]] * 4
    assert quiet == [[]] * 3
    assert others == [([[]] * 4, [[]] * 3)] * 2


def test_batch_norm_gets_one_line_unless_it_is_synced_or_frozen():
    def work():
        unsynced = [(Norm(), {}), (Norm(track_running_stats=False), {}), (Norm(), {"broadcast_buffers": False})]
        quiet = [told(Norm(False), 8), told(Norm(), 11, sync_batchnorm=True)]
        quiet += [told(nn.SyncBatchNorm.convert_sync_batchnorm(Norm()), 8)]
        return [told(model, 16, strategy, max_epochs=2) for model, strategy in unsynced], quiet

    unsynced, quiet = run_ranks(work)[0]
    assert [["sync_batchnorm=True" in text for text in texts] for texts in unsynced] == [[True]] * 3
    assert quiet == [[]] * 3
