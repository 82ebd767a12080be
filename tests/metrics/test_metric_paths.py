from torchmetrics import SumMetric

from lightning_lockstep.metrics.metric_paths import metric_paths


def test_a_dict_may_change_during_the_search():
    class Shrinking:
        def __format__(self, _):
            held.pop("gone", None)
            return "key"

    held = {Shrinking(): [], "gone": [], "sum": (metric := SumMetric())}
    ((path, found),) = metric_paths({"root": held}, barrier=None)
    assert path == "root.sum" and found is metric
