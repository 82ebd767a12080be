"""Each sample counts once in a Metric, wherever the loop updates it."""

from functools import partial

import pytest
import torch
from torchmetrics import MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.aggregation import RunningMean

from tests.fabric.loops import alone, launched, on_ranks, set_up, step
from tests.metric_zoo import Zoo, assert_all_close
from tests.ranks import run_ranks
from tests.toys import collectives_so_far, features, loader


def training(fabric, batch_size, count, method):
    (model, optimizer), found = set_up(fabric), []
    before, after = Zoo(), Zoo()
    batches = fabric.setup_dataloaders(loader(count, batch_size))
    for _ in range(2):
        for index, ids in enumerate(batches):
            optimizer.zero_grad()
            before.feed(ids, errors := model(ids), method)
            fabric.backward(errors.mean())
            optimizer.step()
            after.feed(ids, errors, method)
            if index == 2:
                found += [before.values(), after.values()]
        found += [before.values(), after.values()]
        after.of_loss["loss"].reset()
    return found


@pytest.mark.parametrize(("count", "method", "options"), [(13, "forward", {}), (17, "update", {"last_batch": "pad"})])
def test_before_and_after_the_step(count, method, options):
    loop = partial(training, count=count, method=method)
    assert_all_close(on_ranks(loop, **options), alone(loop, 6))


def evaluating(fabric, batch_size):
    model, found = set_up(fabric)[0], []
    for count, has_gradients, computes in [(13, False, False), (17, False, True), (13, True, True), (2, False, False)]:
        zoo = Zoo()
        with torch.set_grad_enabled(has_gradients):
            for ids in fabric.setup_dataloaders(loader(count, batch_size)):
                zoo.feed(ids, model(ids))
                if computes:
                    found.append(zoo.values())
        found.append(zoo.values())
    return found


@pytest.mark.parametrize("last_batch", ["auto", "pad"])
def test_in_evaluation_whether_a_rank_sits_out_or_stands_in(last_batch):
    assert_all_close(on_ranks(evaluating, last_batch=last_batch), alone(evaluating, 6))


def test_an_evaluation_within_a_stand_in_s_batch_counts_and_the_rest_of_the_batch_does_not():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        trained, evaluated, by_hand = SumMetric(), SumMetric(), SumMetric()
        batches, others = fabric.setup_dataloaders(loader(13, batch_size), loader(7, batch_size))
        for index, ids in enumerate(batches):
            step(fabric, model, optimizer, ids)
            with torch.no_grad():
                for more in others:
                    evaluated.update(more + 1.0)
            model.eval()
            by_hand.update(torch.arange(9.0)[fabric.global_rank :: fabric.world_size])
            model.train()
            trained.update(ids + 1.0)
            if index == 2:
                break
        by_hand.update(torch.arange(9.0)[fabric.global_rank :: fabric.world_size])
        return [metric.compute() for metric in (trained, evaluated, by_hand)]

    assert_all_close(on_ranks(loop), alone(loop, 6))


def test_rank_zero_may_evaluate_alone_between_two_computes():
    def loop(fabric, batch_size):
        (model, optimizer), total = set_up(fabric), SumMetric()
        for ids in fabric.setup_dataloaders(loader(13, batch_size)):
            step(fabric, model, optimizer, ids)
            if not getattr(fabric.strategy, "is_standing_in", False):
                total.update(ids + 1.0)
            total.compute()
            if fabric.is_global_zero:
                model.eval()
                model.train()
        return total.compute().item()

    assert on_ranks(loop) == [alone(loop, 6)] * 3


def test_a_compiled_model_s_loss_is_followed_after_the_step_and_in_evaluation():
    def loop(fabric, batch_size):
        torch.manual_seed(0)
        net, trained, evaluated = torch.nn.Linear(3, 1).double(), RunningMean(window=4), MeanMetric()
        model, optimizer = fabric.setup(torch.compile(net, backend="eager"), torch.optim.SGD(net.parameters(), lr=0.1))
        batches = fabric.setup_dataloaders(loader(11, batch_size))
        for _ in range(2):
            for ids in batches:
                optimizer.zero_grad()
                fabric.backward(loss := model(features(ids)).square().mean().sqrt())
                optimizer.step()
                trained.update(loss.item())
            with torch.no_grad():
                for ids in batches:
                    evaluated(model(features(ids)).square().mean().sqrt())
        return [trained.compute(), evaluated.compute()]

    assert_all_close(on_ranks(loop, 2), alone(loop, 4))


def test_a_mean_that_does_not_sync_weighs_all_batches_alike():
    def loop(fabric, batch_size):
        (model, optimizer), recent = set_up(fabric), RunningMean(window=3, sync_on_compute=False)
        for ids in fabric.setup_dataloaders(loader(11, batch_size)):
            optimizer.zero_grad()
            fabric.backward(loss := model(ids).mean())
            recent.update(loss.detach())
            optimizer.step()
        return recent.compute()

    assert_all_close(on_ranks(loop, 2), alone(loop, 4))


def test_mean_metrics_stay_apart_by_task_and_by_batch_while_gradients_accumulate():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        by_task, twice = [MeanMetric() for _ in range(2)], MeanMetric()
        for index, ids in enumerate(fabric.setup_dataloaders(loader(19, batch_size))):
            errors = model(ids)
            twice.update(errors.max())
            fabric.backward(errors.mean())
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
            twice.update(errors.mean(), len(ids))
            for task, metric in enumerate(by_task):
                if (is_its := ids // 2 % 2 == task).any():
                    metric.update(errors[is_its].mean())
        return [metric.compute() for metric in (*by_task, twice)]

    assert_all_close(on_ranks(loop), alone(loop, 6))


def test_metrics_add_no_collective_to_a_step():
    def costs(metrics):
        fabric, counts = launched(transport="distributed"), []
        model, optimizer = set_up(fabric)
        for ids in fabric.setup_dataloaders(loader(28)):
            counts.append(collectives_so_far())
            optimizer.zero_grad()
            fabric.backward(loss := model(ids).mean())
            optimizer.step()
            for metric in metrics:
                metric.update(loss)
        return torch.tensor(counts[3:]).diff().tolist()

    for plain, with_metrics in run_ranks(lambda: (costs([]), costs([MeanMetric(), RunningMean()]))):
        assert with_metrics == plain


def test_metrics_and_their_classes_are_left_as_they_were():
    def work():
        zoo = Zoo()
        owners = [Metric, MetricCollection, *zoo.modules()]

        def methods():
            return [{name: value for name, value in vars(each).items() if callable(value)} for each in owners]

        before, fabric = methods(), launched()
        model, optimizer = set_up(fabric)
        for ids in fabric.setup_dataloaders(loader(5)):
            step(fabric, model, optimizer, ids)
            zoo.feed(ids, model(ids))
        fabric.strategy.close()
        return methods() == before, torch._C._len_torch_function_stack()

    assert run_ranks(work) == [(True, 0)] * 2
