"""Single jobs, run in this process."""

import json
import logging
import pickle
from importlib.resources import files
from logging.handlers import BufferingHandler

import lightning as L
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from lightning_lockstep import LockstepStrategy, ParameterServerStrategy
from lightning_lockstep.errors import ConfigurationError, LockstepWarning, RankFailedError
from lightning_lockstep.experiments import worker
from lightning_lockstep.experiments.build import build, build_data, build_model
from lightning_lockstep.experiments.job import Job
from lightning_lockstep.experiments.measure import MeasuredBatch, RankFigures, fill_in
from lightning_lockstep.experiments.memory import Probe, largest
from lightning_lockstep.experiments.quiet import quiet_lightning
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.sizes import parse_bytes
from lightning_lockstep.experiments.step_timer import StepTimer
from tests.experiments import own
from tests.experiments.jobs import OWN_DATA, OWN_MODEL, configure, run
from tests.experiments.results import step
from tests.gpu.hardware import Hardware
from tests.ranks import run_ranks


def options(group):
    return sorted(f"{group}={file.name[:-5]}" for file in (files("lightning_lockstep.conf") / group).iterdir())


@pytest.mark.parametrize("choice", options("strategy") + options("experiment") + options("comm_hook"))
def test_every_config_builds(tmp_path, choice):
    job = Job.from_hydra(*configure(choice, "hardware=cpu"), tmp_path)
    strategy = build(job.config["strategy"], "strategy")
    if choice != "comm_hook=powersgd":  # whose state only the launcher's own pickler can send
        strategy = pickle.loads(pickle.dumps(strategy))  # as in a sweep
    assert isinstance(strategy, L.pytorch.strategies.Strategy)
    assert isinstance(build_model(job, build_data(job, 8)), L.LightningModule)


@pytest.mark.parametrize("choice", ["model=mlp", "model=lenet", "model=resnet", "model=transformer data=text"])
def test_every_model_learns(tmp_path, choice):
    result = run(tmp_path, *choice.split(), "trainer.limit_train_batches=15", "trainer.limit_test_batches=1")
    assert len(result.loss_curve) == 15
    assert result.loss_curve[-1] < 0.95 * result.loss_curve[0]
    assert 0 < result.test_accuracy <= 1


def test_the_default_job_learns_digits_and_its_checkpoint_tests_the_same(tmp_path):
    run(tmp_path, "trainer.max_epochs=6")
    written = json.loads((tmp_path / "result.json").read_text())
    assert written["test_accuracy"] > 0.95
    assert (written["format"], written["strategy"], written["replicas"], written["batch_size"]) == (3, "single", 1, 64)
    assert written["samples_per_second"] > 0
    assert written["peak_bytes"] is None
    assert [list(times) for times in written["step_times"]] == [list(step())]

    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    again = run(tmp_path / "again", "trainer.max_epochs=6", f"ckpt_path='{checkpoint}'")
    assert (again.test_accuracy, again.samples_per_second) == (written["test_accuracy"], None)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy format"])
def test_a_checkpoint_resumes_in_either_format_unless_it_is_truncated(tmp_path, is_zip):
    run(tmp_path, OWN_MODEL, OWN_DATA, "batch_size=4")
    (saved,) = (tmp_path / "checkpoints").iterdir()
    file = tmp_path / "copy.ckpt"
    torch.save(torch.load(saved), file, _use_new_zipfile_serialization=is_zip)
    overrides = OWN_MODEL, OWN_DATA, "batch_size=4", "trainer.max_epochs=2", f"ckpt_path='{file}'"
    assert len(run(tmp_path / "resumed", *overrides).loss_curve) == 3

    whole = file.read_bytes()
    for size in (0, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:size])
        for strategy in ("single", "ddp"):
            with pytest.raises(ConfigurationError, match=r"\Ackpt_path=.* is truncated.*\Z"):
                run(tmp_path / "truncated", *overrides, f"strategy={strategy}")


@pytest.mark.parametrize("job", ["model=mlp", f"{OWN_MODEL} {OWN_DATA} batch_size=5"])
def test_three_ranks_report_what_one_process_does(tmp_path, job):
    overrides = [*job.split(), "trainer.max_epochs=2"]
    alone = run(tmp_path / "alone", *overrides)
    run_ranks(lambda: run(tmp_path / "ranks", *overrides, "strategy=ddp", "replicas=3"), size=3)
    ranks = Result.read(tmp_path / "ranks")
    assert (ranks.batch_size, ranks.test_accuracy) == (alone.batch_size, alone.test_accuracy)
    assert ranks.loss_curve == pytest.approx(alone.loss_curve, abs=1e-4)
    assert len(ranks.busy_share) == len(ranks.step_times) == 3
    assert ranks.training_hash == alone.training_hash


@pytest.mark.parametrize("model", ["model=transformer model.network.width=8", "model=lstm model.width=8"])
def test_balanced_ranks_report_what_one_process_does_on_padded_lines(tmp_path, model):
    file = tmp_path / "lines.txt"
    file.write_text("\n".join("abcdefghijklmnopqrstuvw"[: 2 + line**2 % 21] for line in range(71)))
    overrides = [*model.split(), "data=text", f"data.path='{file}'", "data.lines=true", "batch_size=7"]
    alone = run(tmp_path / "alone", *overrides)
    run_ranks(lambda: run(tmp_path / "ranks", *overrides, "strategy=balanced", "replicas=3"), size=3)
    ranks = Result.read(tmp_path / "ranks")
    assert (ranks.batch_size, ranks.balance_by) == (7, "lengths")
    assert ranks.loss_curve == pytest.approx(alone.loss_curve, abs=1e-4)
    assert ranks.test_metrics == pytest.approx(alone.test_metrics, abs=1e-4)


@pytest.mark.parametrize(
    ("strategy", "shares"), [(LockstepStrategy(), [0.25, 0.5]), (ParameterServerStrategy("head"), None)]
)
def test_a_device_is_busy_only_while_it_is_known_to_compute(monkeypatch, strategy, shares):
    times = [step(data=5, forward=1, backward=1, other=1), step(forward=2, update=2, waiting=3, exchange=1)]
    monkeypatch.setattr(LockstepStrategy, "step_times", times)
    result = Result(strategy="any")
    StepTimer().fill_in(result, strategy)
    assert (result.step_times, result.busy_share) == (times, shares)


@pytest.mark.parametrize("package", ["lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"])
def test_tips_are_hidden_whichever_of_lightnings_packages_was_imported_last(monkeypatch, package):
    logger = logging.getLogger(f"{package}.utilities.rank_zero")
    monkeypatch.setattr("lightning_utilities.core.rank_zero.log", logger)
    records = BufferingHandler(100)
    monkeypatch.setattr(logger, "handlers", [records])
    with quiet_lightning():
        L.Trainer(accelerator="cpu", logger=False)
        logger.warning("News")
    assert [record.getMessage() for record in records.buffer] == ["News"]


def test_own_classes_get_only_the_arguments_meant_for_them(tmp_path):
    job = Job.from_hydra(*configure(OWN_MODEL, OWN_DATA, "+model.features=3"), tmp_path)
    assert build_model(job, build_data(job, 4)).lr == 0.1
    job = Job.from_hydra(*configure(OWN_MODEL, OWN_DATA, "model.lr=0.001"), tmp_path)
    assert build_model(job, build_data(job, 4)).lr == 0.001

    result = run(tmp_path, OWN_MODEL, OWN_DATA, "batch_size=4", "trainer.accumulate_grad_batches=2")
    plain = run(tmp_path, OWN_MODEL, OWN_DATA, "batch_size=4")
    assert (result.model, result.data, result.batch_size, result.test_accuracy) == ("Regression", "Points", 4, None)
    assert result.loss_curve[0] == pytest.approx(plain.loss_curve[0])


@pytest.mark.parametrize(
    ("overrides", "nearest"),
    [
        ("+lr=0.5", {"lr": "model.lr"}),
        ("+max_epochs=1 +hardware.seeed=3", {"max_epochs": "trainer.max_epochs", "hardware.seeed": "seed"}),
        ("+trial=1", {"trial": "apart"}),
        ("+lr=0.5 model.lr=${lr}", {}),
        ("+rates.first=0.5 +lr=${rates.first} model.lr=${lr}", {}),
        ("+trial=1 hydra.sweep.subdir=${trial}", {}),
        ("+trainer.profiler=simple experiment=large_output ~trainer.precision", {}),
    ],
)
def test_keys_that_nothing_reads_are_named_with_the_nearest_real_one(tmp_path, overrides, nearest):
    job = Job.from_hydra(*configure(*overrides.split()), tmp_path)
    assert {key: note.split()[-1].rstrip(".") for key, note in job.ignored.items()} == nearest


def test_validation_metrics_are_kept_and_do_not_stop_the_simulation(tmp_path):
    overrides = f"model._target_={own.__name__}.Validated", OWN_DATA, "batch_size=4", "trainer.max_epochs=2", "+lr=1"
    with pytest.warns(LockstepWarning, match="lr has no effect"):
        result = run(tmp_path, *overrides)
    assert [step for step, _ in result.metric_curves["val_error"]] == [3, 6]
    assert result.metrics == {"val_error": result.metric_curves["val_error"][-1][1]}
    assert (result.monitor, result.monitor_mode, result.ignored_keys) == ("val_error", "min", ["lr"])
    assert Result.read(tmp_path) == result
    job = Job.read(tmp_path)
    assert run_ranks(lambda: Probe(job)(4)[0][0] > 0, 1) == [True]


def test_an_own_class_may_take_text_where_its_default_is_a_number(tmp_path):
    result = run(tmp_path, f"model._target_={own.__name__}.ChoosesItsRate", OWN_DATA, "model.lr=auto")
    assert result.train_loss > 0 and not result.notes


def test_defaults_give_way_to_what_the_user_wrote(tmp_path):
    config = Job.from_hydra(*configure("+data.batch_size=7", "trainer.max_steps=900"), tmp_path).config
    assert (config["batch_size"], config["trainer"]["max_epochs"]) == (7, -1)


@pytest.mark.parametrize("setting", ["verify=true", "monitor=loss", "monitor_mode=max"])
def test_keys_that_once_needed_a_plus_still_take_one(setting):
    assert configure(f"+{setting}")[0] == configure(setting)[0] != configure()[0]


def test_the_default_length_follows_the_data():
    lengths = [configure(choice)[0].trainer.max_epochs for choice in ("data=digits", "data=idx", "experiment=memory")]
    assert lengths == [12, 6, 1]


def test_a_built_in_model_is_sized_for_own_data(tmp_path):
    job = Job.from_hydra(*configure(OWN_DATA), tmp_path)
    assert build_model(job, build_data(job, 4))(torch.zeros(2, 3)).shape == (2, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=transformer", "takes text, which data=digits does not give"),
        ("model=lenet data=text", "takes images, which data=text does not give"),
        (f"model=lenet {OWN_DATA}", r"a sample has shape \(3,\)"),
        (
            OWN_MODEL,
            r"first batch of data=digits, \(float32\[64, 1, 8, 8\], int64\[64\]\), with .*cannot be multiplied",
        ),
        ("+model.network.classes=3", "classes is 3, and the data needs 10"),
        ("model._target_=absent.Model", "absent.Model cannot be imported"),
        ("model._target_=torch.nn.Identity", "gives a Identity"),
        ("+model.colour=red", "unexpected keyword argument 'colour'"),
        ("data=text data.path=absent.txt", "absent.txt does not exist"),
        ("+data.batch_size=3 batch_size=4", "contradicts batch_size=4"),
        ("strategy=balanced", "Use data=text"),
        (f"strategy=balanced data=text model=lstm data.path={own.__file__}", r"Add data\.lines=true"),
        ("replicas=0", "replicas=0 cannot be used"),
        ("batch_size=1.5", "batch_size=1.5 cannot be used"),
        ("+trainer.devices=3", "follows from `replicas`"),
        ("trainer.precision=12", "Precision 12 is invalid"),
        ("strategy=lightning_ddp replicas=3", "64 is not a multiple of replicas=3"),
        ("hardware=cuda strategy=dp_output replicas=99", "needs 100 GPUs"),
        ("hardware=simulated trainer.precision=bf16-mixed", "cannot autocast"),
        ("memory_budget=plenty", "memory_budget=plenty is not a size"),
        ("ckpt_path=absent.ckpt", "absent.ckpt is not a file"),
        (f"ckpt_path={own.__file__}", "ckpt_path=.* is truncated, or is no checkpoint"),
        ("model.lr=abc", "model.lr=abc cannot be used"),
        ("trainer.max_steps=ten", "trainer.max_steps=ten cannot be used"),
        ("data_divides_batch=often", "Give true or false"),
        ("monitor_mode=up", "Give min or max"),
    ],
)
def test_a_job_that_cannot_run_says_why_and_records_it(tmp_path, overrides, message):
    with pytest.raises(ConfigurationError, match=message) as caught:
        run(tmp_path, *overrides.split())
    assert Result.read(tmp_path).error == str(caught.value)


def test_another_ranks_failure_is_given_once(tmp_path):
    def job():
        with pytest.raises((RankFailedError, ValueError)):
            run(tmp_path, f"model._target_={own.__name__}.FailsOnRank1", OWN_DATA, "strategy=ddp", "batch_size=4")

    run_ranks(job)
    assert Result.read(tmp_path).error.count("bad sample") == 1


def test_a_refusal_on_another_rank_of_lightnings_ddp_is_one_line(tmp_path, monkeypatch):
    job = Job.from_hydra(*configure("strategy=lightning_ddp", "batch_size=3"), tmp_path)
    monkeypatch.setattr(L.pytorch.utilities.rank_zero_only, "rank", 1)
    with pytest.raises(SystemExit, match=r"^Error on rank 1: strategy=lightning_ddp gives each rank an equal batch"):
        worker._train(job)


def test_another_app_can_use_the_config_groups(tmp_path):
    (tmp_path / "app.yaml").write_text(
        "defaults: [{strategy: ddp}, {model: mlp}, {data: digits}, _self_]\n"
        "hydra: {searchpath: ['pkg://lightning_lockstep.conf']}\n"
    )
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert instantiate(compose("app").strategy).options.split_batches
        config = compose("app", ["strategy=dp"])
    trainer = L.Trainer(strategy=instantiate(config.strategy), accelerator="cpu", devices=2, fast_dev_run=True)
    trainer.fit(instantiate(config.model), instantiate(config.data))
    assert trainer.global_step == 1


def test_figures_weigh_ranks_by_their_samples_and_leave_out_the_warm_up():
    first = [
        MeasuredBatch(0, 0, 2, 2, 9.0, None),
        MeasuredBatch(1, 0, 2, 2, 1.0, 0.5),
        MeasuredBatch(1, 1, 1, 1, 6.0, 0.25),
    ]
    second = [MeasuredBatch(0, 0, 1, 1, 3.0, None), MeasuredBatch(1, 0, 1, 1, 4.0, 0.5)]
    result = Result(strategy="ddp")
    fill_in(result, [RankFigures(first, 2.0, [1.0]), RankFigures(second, 2.0, [0.5])], timed=True)
    assert (result.loss_curve, result.train_loss, result.batch_size) == ([7.0, 2.0, 6.0], 3.0, 3)
    assert (result.samples_per_second, result.samples_per_second_quartiles) == (5.0, [4.5, 5.5])
    assert result.busy_share == [0.5, 0.25]


def test_sizes_and_the_search_for_the_largest_batch():
    assert [parse_bytes(size) for size in (1000, 2e8, "64MB", "1.5 GiB", "2k")] == [1000, 2e8, 64e6, 1.5 * 2**30, 2000]
    for limit in (0, 1, 7, 8, 9, 100):
        assert largest(limit.__ge__, start=8) == limit


def test_a_trainers_simulated_memory_leaves_out_what_the_server_holds(tmp_path):
    def peaks(strategy, vocabulary):
        overrides = f"strategy={strategy} model.vocabulary={vocabulary} model.width=8 data.context=4 batch_size=5"
        job = Job.from_hydra(
            *configure("experiment=rnn_parameter_server", "hardware=cpu", *overrides.split()), tmp_path
        )
        return Probe(job)(5)[0]

    def measure():
        return [peaks("parameter_server", 500), peaks("parameter_server", 5000), peaks("ddp", 5000)]

    ((small, large, whole),) = run_ranks(measure, 1)
    assert small == large == [small[0]] * 2
    assert 0 < large[0] < whole[0] - 2 * 5000 * 8 * 4


@pytest.mark.simulated_gpu
def test_the_memory_of_one_rank_alone_is_what_it_holds_among_others(tmp_path):
    hardware = Hardware.simulated(2)
    jobs = [Job.from_hydra(*configure(f"strategy={s}", "hardware=cpu"), tmp_path) for s in ("ddp", "lightning_ddp")]

    def fit():
        data = build_data(jobs[0], 4)
        model = build_model(jobs[0], data)
        hardware.reset_peak()
        hardware.trainer(limit_train_batches=3, precision="32-true").fit(model, datamodule=data)
        return hardware.peak_bytes(), sum(parameter.nbytes for parameter in model.parameters())

    peak_bytes, weights_bytes = hardware.run(fit)[0]
    ((ours, lightnings),) = run_ranks(lambda: [Probe(job)(8)[0][0] for job in jobs], 1)
    assert ours == pytest.approx(peak_bytes, rel=1e-3)
    assert lightnings == ours + weights_bytes


@pytest.mark.gpu
def test_on_cuda_the_allocator_gives_the_peak(tmp_path):
    result = run(tmp_path, "hardware=cuda", "memory_budget=1GB")
    assert result.memory_source == "cuda"
    assert result.peak_bytes[0] > 1e6
    assert result.largest_batch == 1440
