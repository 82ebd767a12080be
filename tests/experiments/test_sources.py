"""A key in the user's YAML file counts as one on the command line does."""

import pytest

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.job import Job
from tests.experiments import own
from tests.experiments.jobs import configure

GLOBAL = "# @package _global_\n"
MINE = "experiment/mine.yaml"
POINTS = f"_target_: {own.__name__}.Points\n"


def job_of(folder, files, overrides="experiment=mine"):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return Job.from_hydra(*configure(f"hydra.searchpath=['file://{folder}']", *overrides.split()), folder)


@pytest.mark.parametrize(
    ("files", "overrides", "epochs"),
    [
        ({MINE: GLOBAL + "trainer: {max_steps: 900}"}, "experiment=mine", -1),
        ({MINE: GLOBAL + "trainer: {max_time: {hours: 2}}"}, "experiment=mine", -1),
        ({MINE: GLOBAL + "defaults: [large_output, _self_]\ntrainer: {max_steps: 900}"}, "experiment=mine", -1),
        ({MINE: GLOBAL + "steps: 900\ntrainer:\n  max_steps: ${steps}"}, "experiment=mine", -1),
        ({"trainer/long.yaml": "defaults: [default, _self_]\nmax_steps: 900"}, "trainer=long", -1),
        ({}, "trainer={max_steps:900}", -1),
        ({MINE: GLOBAL + "trainer: {max_steps: 900, max_epochs: 12}"}, "experiment=mine", 12),
        ({MINE: GLOBAL + "trainer: {max_epochs: 3}"}, "experiment=mine trainer.max_steps=900", 3),
        ({MINE: GLOBAL + "trainer: {max_steps: 900}"}, "experiment=mine trainer.max_steps=-1", 12),
        ({"trainer/short.yaml": "defaults: [default, _self_]\nmax_epochs: 3"}, "trainer=short", 3),
    ],
)
def test_only_a_number_of_epochs_that_the_user_wrote_ends_a_run_early(tmp_path, files, overrides, epochs):
    job = job_of(tmp_path, files, overrides)
    assert (job.config["trainer"]["max_epochs"], job.ignored) == (epochs, {})


@pytest.mark.parametrize(
    ("text", "key", "hint"),
    [
        ("batchsize: 16", "batchsize", "The nearest real key is batch_size."),
        ("trainner: {max_steps: 5}", "trainner.max_steps", "The nearest real key is trainer.max_steps."),
        ("hardware: {acelerator: cpu}", "hardware.acelerator", "The nearest real key is hardware.accelerator."),
        ("trainer.max_steps: 5", "trainer.max_steps", "A YAML file nests keys by indentation, and not by dots."),
    ],
)
def test_a_key_that_nothing_reads_is_named_with_its_file(tmp_path, text, key, hint):
    job = job_of(tmp_path, {MINE: GLOBAL + text})
    assert job.ignored == {key: f"{key} in {MINE} has no effect, since nothing reads it. {hint}"}


@pytest.mark.parametrize(
    "head",
    ["\ufeff" + GLOBAL, "# Mine.\n" + GLOBAL, "---\n" + GLOBAL, "", "# package _global_\n", "# @package global\n"],
)
def test_an_experiment_that_hydra_misplaces_is_refused(tmp_path, head):
    with pytest.raises(ConfigurationError, match="`# @package _global_`") as caught:
        job_of(tmp_path, {MINE: head + "batch_size: 16"})
    assert MINE in str(caught.value)


def test_an_overlooked_package_line_is_refused_in_any_group_unless_it_changes_nothing(tmp_path):
    with pytest.raises(ConfigurationError, match=r"overlooked `# @package _global_` in hardware/mine\.yaml"):
        job_of(tmp_path, {"hardware/mine.yaml": "# Mine.\n" + GLOBAL + "replicas: 3"}, "hardware=mine")
    job = job_of(tmp_path, {"hardware/mine.yaml": "# Mine.\n# @package hardware\naccelerator: cpu"}, "hardware=mine")
    assert job.ignored == {}


def test_the_batch_size_is_the_one_that_the_user_wrote_last(tmp_path):
    files = {"data/points.yaml": POINTS + "batch_size: 7", MINE: GLOBAL + "batch_size: 5"}
    choices = ["", "experiment=mine", "experiment=mine data.batch_size=3", "batch_size=2"]
    assert [job_of(tmp_path, files, f"data=points {more}").config["batch_size"] for more in choices] == [7, 5, 3, 2]
    with pytest.raises(ConfigurationError, match="contradicts batch_size=5"):
        job_of(tmp_path, {MINE: GLOBAL + "batch_size: 5\ndata: {batch_size: 7}"})


def test_text_for_a_number_is_refused_in_a_file(tmp_path):
    with pytest.raises(ConfigurationError, match=r"trainer\.max_steps=ten cannot be used"):
        job_of(tmp_path, {MINE: GLOBAL + "trainer: {max_steps: ten}"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hardware: cpu", f"`hardware: cpu` in {MINE} .* `- override /hardware: cpu`"),
        ("comm_hook: fp16", "`- override /comm_hook: fp16`"),
        ("strategy: dp", "`- override /strategy: dp`"),
        ("trainer:\n#  max_steps: 5", f"`trainer:` in {MINE} has no keys under it"),
        ("trainer:\n  max_time: 1:00:00:00", "max_time is the number 216000.* in quotes"),
    ],
)
def test_a_value_that_yaml_reads_otherwise_than_meant_is_refused(tmp_path, text, message):
    with pytest.raises(ConfigurationError, match=message):
        job_of(tmp_path, {MINE: GLOBAL + text})


def test_an_own_class_keeps_an_argument_that_equals_our_default(tmp_path):
    job = job_of(tmp_path, {MINE: GLOBAL + f"model: {{_target_: {own.__name__}.Regression, lr: 0.001}}"})
    assert job.config["model"] == {"_target_": f"{own.__name__}.Regression", "lr": 0.001}
