"""Made-up results, for the tests of the report."""

from lightning_lockstep.experiments import report
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.timing.clock import Part


def result(strategy, rate=100.0, **figures):
    usual = {
        "replicas": 2,
        "samples_per_second": rate,
        "samples_per_second_quartiles": rate and [rate - 5, rate + 5],
        "loss_curve": [2.0, 1.0],
        "train_loss": 1.0,
    }
    return Result(strategy=strategy, **usual | figures)


def save(folder, *results):
    for number, one in enumerate(results):
        (folder / str(number)).mkdir()
        one.write(folder / str(number))
    return report.load(folder)


def said(folder, *results):
    return " ".join(report.verdict(save(folder, *results)))


def monitored(value, mode="min", **more):
    return {"metrics": {"score": value}, "monitor": "score", "monitor_mode": mode, **more}


def step(**milliseconds):
    return {part.value: milliseconds.get(part, 0) / 1000 for part in Part}
