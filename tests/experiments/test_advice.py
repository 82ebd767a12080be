"""The verdict ranks different trainings by their result, and ways to run one training by speed and memory."""

import pytest
from torch import nn

from lightning_lockstep.experiments.job import Job
from lightning_lockstep.experiments.training import split_dependent_layers, training_hash
from tests.experiments.jobs import configure
from tests.experiments.results import monitored, result, said, step


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("replicas", "1 2"),
        ("hardware", "cpu cuda"),
        ("strategy.transport", "distributed shared_memory"),
        ("data.num_workers", "0 4"),
    ],
)
def test_jobs_that_train_the_same_thing_are_ranked_by_speed(tmp_path, key, values):
    slow, fast = values.split()
    text = said(
        tmp_path,
        result("dp", 100, overrides={key: slow}, **monitored(1.0)),
        result("dp", 200, overrides={key: fast}, **monitored(1.03)),
    )
    assert text.endswith(f"Verdict: use dp {key}={fast} for speed.")
    assert "train the same thing, yet end with a score of 1 and 1.03" in text


@pytest.mark.parametrize(
    ("other", "figures", "cause"),
    [
        ("dp", {"split_dependent_layers": ["dropout"]}, "is dropout, whose masks"),
        ("dp", {"split_dependent_layers": ["BatchNorm"]}, "is BatchNorm, which sees"),
        ("lightning_ddp", {}, "is that Lightning's ddp shuffles"),
        ("dp", {"hardware": "cuda"}, "is that other hardware"),
        ("dp", {}, "is dropout, augmentation or BatchNorm, or else rounding"),
    ],
)
def test_a_gap_between_strategies_is_a_remark_with_its_likely_cause(tmp_path, other, figures, cause):
    text = said(
        tmp_path, result("ddp", 200, **monitored(0.8, "max")), result(other, **monitored(0.9, "max"), **figures)
    )
    assert f"The likely cause {cause}" in text
    assert text.endswith("Verdict: use Lockstep for speed.")


def test_the_best_training_is_chosen_first_and_then_its_fastest_job(tmp_path):
    jobs = [
        result(strategy, rate, overrides={"model.lr": lr}, **monitored(value))
        for strategy, lr, rate, value in [
            ("dp", "0.1", 100, 1.0),
            ("ddp", "0.1", 200, 1.1),
            ("dp", "1", 300, 2.0),
            ("ddp", "1", 400, 2.2),
        ]
    ]
    assert said(tmp_path, *jobs).endswith(
        "use Lockstep model.lr=0.1 for speed. By the last score, best first: model.lr=0.1 (1.05), model.lr=1 (2.1)."
    )


@pytest.mark.parametrize("key", ["comm_hook", "trainer.precision", "batch_size"])
def test_a_setting_that_changes_the_arithmetic_is_still_ranked_by_its_result(tmp_path, key):
    jobs = [result("dp", 100 * value, overrides={key: str(value)}, **monitored(value)) for value in (1, 2)]
    assert f"Verdict: use dp {key}=1. By the last score" in said(tmp_path, *jobs)


def test_a_job_that_diverged_is_not_advised_for_its_speed(tmp_path):
    text = said(tmp_path, result("dp", **monitored(1.0)), result("ddp", 200, **monitored(None)))
    assert "Lockstep ended with no finite score" in text
    assert text.endswith("Verdict: use dp.")


@pytest.mark.parametrize(("hashes", "advised"), [("xx", "experiment=b for speed"), ("xy", "experiment=a.")])
def test_experiment_files_are_told_apart_by_what_they_train(tmp_path, hashes, advised):
    jobs = [
        result("dp", 100 * value, overrides={"experiment": name}, training_hash=digest, **monitored(value))
        for name, value, digest in zip("ab", (1, 2), hashes, strict=True)
    ]
    assert f"Verdict: use dp {advised}" in said(tmp_path, *jobs)


def test_the_hash_follows_only_what_is_trained(tmp_path):
    def digest(overrides, folder="0"):
        path = f"+model.pictures='{tmp_path / folder}/pictures'"
        job = Job.from_hydra(*configure("hardware=cpu", path, *overrides.split()), tmp_path / folder)
        return training_hash(job.config, str(job.folder), job.config["batch_size"])

    plain = digest("")
    assert digest("strategy=dp_output replicas=3 seed=1 trainer.enable_progress_bar=false", folder="1") == plain
    assert len({plain, *map(digest, ["model.lr=1", "batch_size=8", "comm_hook=fp16"])}) == 4


def test_layers_that_depend_on_the_split_are_found():
    assert split_dependent_layers(nn.Sequential(nn.Dropout(0.0), nn.LayerNorm(3)), False) == []
    model = nn.ModuleList([nn.LSTM(3, 3, 2, dropout=0.1), nn.BatchNorm1d(3)])
    assert split_dependent_layers(model, False) == ["dropout", "BatchNorm"]
    assert split_dependent_layers(model, True) == ["dropout"]


def test_strategies_that_got_different_batches_are_not_passed_off_as_alike(tmp_path):
    jobs = result("ddp", batch_size=4, training_hash="x"), result("lightning_ddp", batch_size=8, training_hash="y")
    assert "Lockstep trained at a global batch of 4 and lightning_ddp at 8." in said(tmp_path, *jobs)


def test_curves_that_part_get_a_cause_and_do_not_hide_those_that_coincide(tmp_path):
    apart = result("lightning_ddp", loss_curve=[2.1, 1.0], training_hash="x")
    text = said(tmp_path, apart, result("ddp", training_hash="x"), result("dp", training_hash="x"))
    assert "differ by up to 0.1. The likely cause is that Lightning's ddp" in text
    assert "The curves of Lockstep and dp do coincide." in text


def test_a_starved_loader_is_named(tmp_path):
    starved = result("ddp", step_times=[step(data=8, forward=2), step(data=1, waiting=7, forward=2)])
    text = said(tmp_path, starved, result("dp", step_times=[step(data=1, forward=9)]))
    assert "Under Lockstep, loading data took up to 80% of a step." in text
    assert "balance_by" not in text


def test_the_verdict_names_what_balancing_gained(tmp_path):
    text = said(
        tmp_path,
        result("lightning_ddp", 90),
        result("ddp", 100, step_times=[step(forward=7, waiting=3)] * 2),
        result("balanced", 180, step_times=[step(forward=19, waiting=1)] * 2, balance_by="lengths"),
    )
    assert "With balance_by, Lockstep ran 1.80 times as fast. Waiting for a slower rank took 30% of a step" in text
    assert text.endswith("Verdict: use Lockstep with balance_by for speed.")
