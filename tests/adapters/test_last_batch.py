"""The user's own collectives, on batches that do not divide evenly."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from tests.adapters.test_results import Predicts, joined
from tests.adapters.test_steps import RawContrastive
from tests.ranks import run_ranks, try_ranks
from tests.toys import (
    LIGHTNING,
    TRANSPORTS,
    Stream,
    Toy,
    assert_all_equal,
    fitted,
    loader,
    notices,
    plain,
    rank,
    trainer,
    transports_in_turn,
    weights,
)


def gather(ids):
    parts = [torch.full_like(ids, -1) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, ids)
    return torch.cat(parts)


def gather_into_tensor(ids):
    dist.all_gather_into_tensor(whole := ids.repeat(dist.get_world_size()).fill_(-1), ids)
    return whole


def ring(ids):
    theirs, size = torch.full_like(ids, -1), dist.get_world_size()
    requests = [dist.irecv(theirs, (rank() - 1) % size), dist.isend(ids, (rank() + 1) % size)]
    for request in requests:
        request.wait()
    return theirs


def sent_by(sender):
    """A message from one of two ranks to the other. Unlike in a ring, only one rank can find fault with it."""

    def call(ids):
        if rank() == sender:
            dist.send(ids, 1 - sender)
            return ids
        dist.recv(theirs := torch.full_like(ids, -1), sender)
        return theirs

    return call


def reduce_rows(ids):
    dist.all_reduce(total := ids.clone())
    return total


def reduce_statistics(ids):
    dist.all_reduce(total := torch.stack([ids.sum(), torch.tensor(len(ids))]))
    return total


def gather_any_lengths(ids):
    lengths = gather(torch.tensor([len(ids)]))
    return gather(torch.cat([ids, ids.new_zeros(lengths.max() - len(ids))]))


def pass_on_a_sum(ids):
    return ring(ids.sum().view(1))


def calling(call, hook="training_step", last_only=False):
    """A model whose `hook` makes the call, and notes what it got."""

    class Model(Predicts):
        def communicate(self, name, ids, index):
            if name == hook and (index == 2 or not last_only):
                self.seen.append(call(ids).tolist())

        def training_step(self, ids, index):
            self.communicate("training_step", ids, index)
            return self.loss(ids)

        def on_train_batch_end(self, outputs, ids, index):
            self.communicate("on_train_batch_end", ids, index)

        def validation_step(self, ids, index):
            self.log("mean", ids.float().mean())

        def on_validation_batch_end(self, outputs, ids, index):
            self.communicate("on_validation_batch_end", ids, index)

    return Model()


@pytest.mark.parametrize(
    ("hook", "transport"), transports_in_turn(["training_step", "on_train_batch_end", "on_validation_batch_end"])
)
def test_calls_with_a_row_a_sample_get_a_padded_batch_and_one_notice(hook, transport):
    def work():
        results = []
        for call in (gather, gather_into_tensor, ring, reduce_rows):
            with notices() as texts:
                trainer({"transport": transport}).fit(model := calling(call, hook), loader(23, 4), loader(23, 4))
            results.append((len(model.seen), model.seen[-1], ["padded" in text for text in texts]))
        return results

    whole = [16, 17, 18, 19, 20, 21, 22, 20]
    assert run_ranks(work)[0] == [(3, last, [True]) for last in (whole, whole, whole[4:], [36, 38, 40, 39])]


@pytest.mark.parametrize("last_only", [False, True])
def test_calls_whose_shapes_are_equal_anyway_leave_the_step_exact(last_only):
    calls = (reduce_statistics, gather_any_lengths, pass_on_a_sum)

    def work():
        with notices() as texts:
            models = [calling(call, last_only=last_only) for call in calls]
            return [(fitted(model, loader(23, 4)), model.seen[-1]) for model in models], texts

    (first, texts), (second, _) = run_ranks(work)
    assert_all_equal([ended for ended, _ in first + second], plain(Toy(), loader(23, 8)))
    assert [last for _, last in first] == [[133, 7], [16, 17, 18, 19, 20, 21, 22, 0], [63]]
    assert texts == []


@pytest.mark.parametrize("hook", ["training_step", "on_validation_batch_end"])
def test_a_first_call_on_the_last_batch_finds_a_rank_without_samples_standing_in(hook):
    def work():
        results = []
        for call in (gather, ring):
            run, model = trainer(), calling(call, hook, last_only=True)
            run.fit(model, loader(9), loader(9))
            results.append((weights(model), model.seen, run.callback_metrics["mean"].item()))
        return results

    first, second = run_ranks(work)
    assert_all_equal([result[0] for result in first + second], plain(Toy(), loader(9, 4)))
    assert [result[1:] for result in first] == [result[1:] for result in second] == [([[8, 8]], 4), ([[8]], 4)]


@pytest.mark.parametrize("hook", ["training_step", "on_validation_batch_end"])
@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (gather, "(4,) on rank 0, (3,) on rank 1"),
        (gather_into_tensor, "(4,) on rank 0, (3,) on rank 1"),
        (reduce_rows, "(4,) on rank 0, (3,) on rank 1"),
        (sent_by(0), "(3,) on rank 1, which was sent a longer one"),
        (sent_by(1), "(4,) on rank 0, which was sent a shorter one"),
    ],
    ids=["gather", "gather_into_tensor", "reduce_rows", "longer_message", "shorter_message"],
)
def test_a_first_call_with_unequal_shapes_names_the_fix_which_works(call, shapes, hook):
    def work(**strategy):
        trainer(strategy).fit(model := calling(call, hook, last_only=True), loader(23, 4), loader(23, 4))
        return model.seen

    for outcome in try_ranks(work):
        assert outcome.exit_code == 1
        assert 'last_batch="pad"' in outcome.error
        assert f"shapes that differ ({shapes})" in outcome.error
    assert all(len(seen) == 1 and -1 not in seen[0] for seen in run_ranks(lambda: work(last_batch="pad")))


@pytest.mark.parametrize("hook", ["training_step", "on_validation_batch_end"])
@pytest.mark.parametrize("count", [25, 35])
def test_calls_on_a_subgroup(hook, count):
    def work():
        def gather_in_pair(ids):
            if rank():
                dist.all_gather(parts := [torch.empty_like(ids) for _ in range(2)], ids, group=model.pair)
            return torch.cat(parts) if rank() else ids

        model = calling(gather_in_pair, hook)
        model.on_fit_start = lambda: setattr(model, "pair", dist.new_group([1, 2]))
        trainer().fit(model, loader(count, 4), loader(count, 4))
        return model.seen[-1]

    assert run_ranks(work, 3)[1:] == [[24, 24] if count == 25 else [28, 29, 30, 31, 32, 33, 34, 32]] * 2


@pytest.mark.parametrize("count", [17, 23])
def test_a_collate_function_may_make_collectives(count):
    def work():
        gathered = []

        def collate(samples):
            gathered.append(gather(torch.stack(samples)).tolist())
            return torch.stack(samples)

        trainer().fit(calling(None, None), *(loader(count, 4, collate_fn=collate) for _ in range(2)))
        return len(gathered), gathered[2], gathered[5]

    last = [16, 16] if count == 17 else [16, 17, 18, 19, 20, 21, 22, 20]
    assert run_ranks(work) == [(6, last, last)] * 2


class Batches(list):
    if LIGHTNING < (2, 6):  # It reads this of any loader that validates, under every strategy.
        sampler = None


LOADERS = {
    "a sampler": lambda: loader(14, 4),
    "one sample": lambda: loader(1, 4),
    "workers": lambda: loader(14, 4, num_workers=1),
    "a batch sampler": lambda: DataLoader(torch.arange(14), batch_sampler=Batches([[0], [1, 2, 3], [4, 5], [6, 7]])),
    "a stream": lambda: DataLoader(Stream([5, 0, 2]), batch_size=3),
    "whole batches": lambda: DataLoader(list(torch.arange(14).split(4)), batch_size=None),
}


def test_pad_gives_equal_shapes_in_every_stage_and_each_prediction_once():
    class Model(Predicts):
        def on_before_batch_transfer(self, ids, index):
            self.seen.append((self.trainer.state.stage, len(ids)))
            return ids

        def validation_step(self, ids, index):
            self.log("batches", 1.0, reduce_fx="sum")

        test_step = validation_step

    def work():
        results = {}
        for name, make in LOADERS.items():
            run, model = trainer({"last_batch": "pad"}), Model()
            run.fit(model, make(), make())
            run.test(model, make(), verbose=False)
            predicted = sorted(joined(run.predict(model, make())))
            results[name] = [entry for entry in model.seen if isinstance(entry, tuple)], predicted
        return results

    first, *others = run_ranks(work, 3)
    assert others == [first, first]
    assert [len({stage for stage, _ in seen}) for seen, _ in first.values()] == [4] * 6
    assert [predicted for _, predicted in first.values()] == [list(range(n)) for n in (14, 1, 14, 8, 7, 14)]


def test_a_run_that_resumes_at_the_ragged_batch_pads_it_as_the_unbroken_run_does(tmp_path):
    def work():
        first = trainer(max_steps=2)
        first.fit(RawContrastive(), loader(23, 4))
        first.save_checkpoint(tmp_path / "two.ckpt")
        trainer().fit(resumed := RawContrastive(), loader(23, 4), ckpt_path=tmp_path / "two.ckpt")
        return torch.equal(weights(resumed), fitted(RawContrastive(), loader(23, 4)))

    assert run_ranks(work) == [True, True]


MISSING = (1, 4, 5, 6, 7, 13, 16, 17, 18, 19, 20, 21, 22, 23, 26)
SAMPLES = [None if index in MISSING else index for index in range(30)]


def drop_missing(samples):
    kept = [sample for sample in samples if sample is not None]
    return torch.tensor(kept) if kept else None


class Validates(Toy):
    def validation_step(self, ids, index):
        self.log("mean", ids.float().mean())


class Manual(Validates):
    def build(self):
        self.automatic_optimization = False

    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(ids))
        self.optimizers().step()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("model", "workers", "options"),
    [(Validates, 0, {}), (Validates, 1, {}), (Validates, 0, {"accumulate_grad_batches": 2}), (Manual, 0, {})],
)
def test_samples_that_the_collate_function_drops_carry_no_weight(model, workers, options, transport):
    def work(strategy, size, validation_samples):
        data = DataLoader(SAMPLES, size, collate_fn=drop_missing, num_workers=workers)
        run, built = trainer(strategy, max_epochs=2, **options), model()
        run.fit(built, data, DataLoader(validation_samples, size, collate_fn=drop_missing))
        return weights(built), run.global_step, pytest.approx(run.callback_metrics["mean"].item())

    results = run_ranks(lambda: work({"transport": transport}, 4, SAMPLES))
    expected, *rest = work("auto", 8, [sample for sample in SAMPLES if sample is not None])
    assert_all_equal([result[0] for result in results], expected)
    assert [result[1] for result in results] == [rest[0]] * 2
    assert results[1][2].expected == rest[1]


def test_dropped_samples_with_the_user_s_own_sampler_or_a_stream():
    class Gaps(Stream):
        def __iter__(self):
            return iter(SAMPLES[rank() : 16 : 2])

    def work():
        sampler = DistributedSampler(range(16), 2, rank(), shuffle=False)
        loaders = (
            DataLoader(SAMPLES, 1, sampler=sampler, collate_fn=drop_missing),
            DataLoader(Gaps([]), 1, collate_fn=drop_missing),
        )
        return [fitted(Toy(), data) for data in loaders]

    batches = [batch for batch in DataLoader(SAMPLES[:16], 2, collate_fn=drop_missing) if batch is not None]
    assert_all_equal([ended for result in run_ranks(work) for ended in result], plain(Toy(), batches))


def test_a_sample_that_the_collate_function_replaces_counts():
    def collate(samples):
        return torch.tensor([sample or 0 for sample in samples])

    results = run_ranks(lambda: fitted(Toy(), DataLoader(SAMPLES, 4, collate_fn=collate)))
    assert_all_equal(results, plain(Toy(), DataLoader(SAMPLES, 8, collate_fn=collate)))


def gather_by_reduction(rows):
    whole = rows.new_zeros(2, *rows.shape)
    whole[rank()] = rows
    dist.all_reduce(whole := whole.flatten(0, 1))
    return len(whole) // 2


def count_then_gather(rows):
    dist.all_reduce((rows > 0).sum())
    return len(gather(rows)) // 2


def reduce_columns(rows):
    dist.all_reduce(columns := rows.T.contiguous())
    return columns.shape[1]


@pytest.mark.parametrize("call", [gather_by_reduction, count_then_gather, reduce_columns])
def test_less_plain_calls_with_a_row_a_sample_get_a_padded_batch(call):
    class Model(Toy):
        def training_step(self, ids, index):
            self.seen.append(call(self.hidden(ids).detach()))
            return self.loss(ids)

    def work():
        fitted(model := Model(), loader(29, 5))
        return model.seen

    assert run_ranks(work) == [[5, 5, 5]] * 2


def test_a_stream_s_second_batch_is_padded_although_it_was_read_ahead():
    class Model(Toy):
        def training_step(self, ids, index):
            self.seen.append(len(gather(ids)))
            return self.loss(ids)

    def work():
        fitted(model := Model(), DataLoader(Stream([8, 7]), batch_size=4))
        return model.seen

    assert run_ranks(work) == [[8, 8]] * 2


def test_all_gather_in_a_hook_leaves_the_step_exact():
    class Model(Toy):
        def on_train_batch_end(self, outputs, ids, index):
            self.all_gather(ids)

    assert_all_equal(run_ranks(lambda: fitted(Model(), loader(23, 4))), plain(Toy(), loader(23, 8)))


def test_a_call_after_a_bare_optimizer_s_step_is_seen():
    class Model(Toy):
        def build(self):
            self.automatic_optimization = False

        def training_step(self, ids, index):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(self.loss(ids))
            optimizer.step()
            self.seen.append(len(gather(ids)))

    def work():
        fitted(model := Model(), loader(23, 4))
        return model.seen

    assert run_ranks(work) == [[8, 8, 8]] * 2


@pytest.mark.parametrize("how", ["from any rank", "by tags"])
def test_messages_need_not_be_received_as_they_were_sent(how):
    class Model(Toy):
        def training_step(self, ids, index):
            first, second = torch.tensor([1.0 * rank()]), torch.tensor([2.0 * rank()])
            if rank() == 1:
                dist.send(second, 0, tag=2)
                dist.send(first, 0, tag=1)
            elif how == "from any rank":
                assert (dist.recv(second, tag=2), dist.recv(first, tag=1)) == (1, 1)
            else:
                for request in [dist.irecv(first, 1, tag=1), dist.irecv(second, 1, tag=2)]:
                    request.wait()
            self.seen.append((first.item(), second.item()))
            return self.loss(ids)

    def work():
        fitted(model := Model(), loader(23, 4))
        return model.seen

    assert run_ranks(work) == [[(1, 2)] * 3] * 2


def test_a_checkpoint_from_the_first_batch_remembers_to_pad(tmp_path):
    class Model(Toy):
        def training_step(self, ids, index):
            gather(ids)
            return self.loss(ids)

        def on_train_batch_end(self, outputs, ids, index):
            if index == 0:
                self.trainer.save_checkpoint(tmp_path / "first.ckpt")

    def work():
        trainer().fit(unbroken := Model(), loader(15, 4))
        trainer().fit(resumed := Model(), loader(15, 4), ckpt_path=tmp_path / "first.ckpt")
        return torch.equal(weights(unbroken), weights(resumed))

    assert all(run_ranks(work))


def keep_some(samples):
    kept = [sample for sample in samples if sample is not None]
    return torch.tensor(kept) if kept else None


def test_a_rank_whose_samples_were_all_dropped_joins_an_evaluation_s_collective():
    class Model(Toy):
        def validation_step(self, ids, index):
            self.seen.append(len(self.all_gather(torch.tensor(index))))

    def work():
        batches = DataLoader([0, 1, None, None, 4, 5, 6, 7], 2, collate_fn=keep_some)
        trainer().validate(model := Model(), batches, verbose=False)
        return model.seen

    assert run_ranks(work) == [[2, 2]] * 2


class OpenedInTheWorker(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return None if index in (2, 3) else self.table[index]


def open_table(worker):
    torch.utils.data.get_worker_info().dataset.table = list(range(8))


def test_the_batch_that_replaces_an_empty_one_is_loaded_in_a_worker():
    def work():
        options = {"num_workers": 1, "worker_init_fn": open_table, "collate_fn": keep_some}
        return fitted(Toy(), DataLoader(OpenedInTheWorker(), 2, **options))

    assert_all_equal(run_ranks(work), plain(Toy(), [[0, 1], [4, 5, 6, 7]]))


def test_statistics_of_as_many_classes_as_samples_do_not_pad_the_batch():
    class Model(Toy):
        def training_step(self, ids, index):
            dist.all_reduce(counts := torch.bincount(ids % 4, minlength=4))
            sums = torch.nn.functional.one_hot(ids % 4, 4).sum(0)
            self.seen = [
                counts.tolist(),
                self.all_gather(sums).sum(0).tolist(),
                gather(sums).view(2, 4).sum(0).tolist(),
            ]
            return self.loss(ids)

    def work():
        with notices() as told:
            fitted(model := Model(), loader(23, 4))
        return model.seen, told

    assert run_ranks(work)[0] == ([[2, 2, 2, 1]] * 3, [])
