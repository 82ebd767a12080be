"""torchmetrics' wrappers and collections, all fed from a batch of sample ids and its errors."""

import pytest
import torch
import torchmetrics as tm
from torch import nn
from torchmetrics import wrappers
from torchmetrics.aggregation import RunningMean, RunningSum
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryPrecision, BinaryRecall, MulticlassRecall


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        precision, recall = BinaryPrecision(), BinaryRecall()
        self.of_rows = nn.ModuleDict(
            {
                "mean": tm.MeanMetric(),
                "running mean": RunningMean(window=2),
                "running sum": RunningSum(window=3),
                "cat": tm.CatMetric(),
            }
        )
        self.of_labels = nn.ModuleDict(
            {
                "area": BinaryAUROC(),
                "running accuracy": wrappers.Running(BinaryAccuracy(), window=2),
                "composition": 2 * precision * recall / (precision + recall + 0.1),
                "transformed": wrappers.LambdaInputTransformer(BinaryAccuracy(), transform_pred=torch.square),
                "minmax": wrappers.MinMaxMetric(BinaryAccuracy()),
                # The first two have the same states after samples 0 and 1, but not after the whole first batch.
                "groups": tm.MetricCollection(
                    {"a": BinaryAccuracy(0.3), "b": BinaryAccuracy(0.45), "c": BinaryPrecision(), "d": BinaryRecall()}
                ),
                "running group": tm.MetricCollection(
                    {"a": wrappers.Running(BinaryPrecision(), 2), "b": wrappers.Running(BinaryRecall(), 2)}
                ),
                "tracker": wrappers.MetricTracker(BinaryAccuracy()),
            }
        )
        self.of_labels["tracker"].increment()
        self.of_loss = nn.ModuleDict({"loss": tm.MeanMetric(), "running loss": RunningMean(window=2)})
        self.others = nn.ModuleDict(
            {
                "count": tm.SumMetric(),
                "twice": RunningSum(window=3),
                "some batches": RunningSum(window=2),
                "classwise": wrappers.ClasswiseWrapper(MulticlassRecall(3, average=None)),
                "outputs": wrappers.MultioutputWrapper(tm.MeanAbsoluteError(), 2),
                "tasks": wrappers.MultitaskWrapper({"label": BinaryAccuracy(), "score": tm.MeanSquaredError()}),
            }
        )

    def feed(self, ids, errors, method="update"):
        scores, labels, others = (ids * 1.7).sin().sigmoid(), (ids % 3 != 1).long(), self.others
        loss = errors.detach().square().mean().sqrt()
        calls = [
            *((metric, ids + 1.0) for metric in self.of_rows.values()),
            *((metric, scores, labels) for metric in self.of_labels.values()),
            (self.of_loss["loss"], loss),
            (self.of_loss["running loss"], loss.item()),
            (others["count"], len(ids)),
            (others["twice"], ids + 1.0),
            (others["twice"], ids * 10.0),
            (others["classwise"], ids // 2 % 3, ids % 3),
            (others["outputs"], torch.stack([scores, -scores], 1), torch.stack([labels, ids], 1)),
            (others["tasks"], {"label": scores, "score": scores}, {"label": labels, "score": labels}),
        ]
        if (fifths := (ids + 1.0) * (ids % 5 == 0)).any():
            calls.append((others["some batches"], fifths))
        for metric, *arguments in calls:
            (metric.update if method == "update" else metric)(*arguments)

    def named(self):
        return {name: metric for kind in self.children() for name, metric in kind.items()}

    def values(self):
        values = {name: metric.compute() for name, metric in self.named().items()}
        return numbers({**values, "cat": values["cat"].sort().values})


def numbers(value, path=""):
    """A nest of tensors as one flat dict."""
    if not isinstance(value, dict | list):
        value = torch.as_tensor(value).tolist()
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: number for key, item in items for name, number in numbers(item, f"{path}/{key}").items()}


def assert_all_close(by_rank, expected):
    right = numbers(expected)
    for found in map(numbers, by_rank):
        pairs = {name: (found.get(name), right.get(name)) for name in {**found, **right}}
        wrong = {name: pair for name, pair in pairs.items() if pair[0] != pytest.approx(pair[1], rel=1e-5)}
        assert not wrong, wrong
