"""Programs that are run again to make their ranks. Each test pays for new interpreters, so each checks much."""

import multiprocessing.process
import sys
from types import SimpleNamespace

import pytest
import torch
from hydra import compose, initialize
from hydra.core.hydra_config import HydraConfig

from lightning_lockstep.launch import script, situation
from tests.launch.jobs import run_python, unbroken_weights, without_hydra, write_script


def test_one_script_without_hydra_with_several_trainers_and_a_late_failure(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    write_script(
        tmp_path / "train.py",
        """
        import pytest, torch.distributed as dist

        assert sys.argv.pop() == "an argument" and sys.flags.dont_write_bytecode
        assert sys.modules["hydra"] is sys.modules["omegaconf"] is None
        os.chdir("elsewhere")
        first, model = trainer(), Model()
        first.fit(model, loader())
        dist.barrier()
        first.test(model, loader(), verbose=False)
        with pytest.raises(ValueError, match="already runs as 2 ranks"):
            trainer(devices=3).fit(Model(), loader())
        first.strategy.close()
        assert not dist.is_initialized()

        trainer().fit(model := Model(), loader())
        torch.testing.assert_close(model.weight, unbroken_weights())
        Path(f"done{os.environ['LOCAL_RANK']}").touch()
        if dist.get_rank() == 1:
            time.sleep(1)
            raise KeyError("after fit")
        """,
    )
    code, output = run_python(tmp_path, "-B", "-m", "train", "an argument", env=without_hydra(tmp_path))
    assert {path.name for path in (tmp_path / "elsewhere").iterdir()} == {"done0", "done1"}, output
    assert code == 1 and output.splitlines()[-1] == "Rank 1 raised KeyError: 'after fit'"


def test_a_single_hydra_run_stays_in_one_folder(tmp_path):
    path = write_script(
        tmp_path / "app.py",
        """
        import hydra, logging

        @hydra.main(version_base=None)
        def main(config):
            (fitted := trainer(config.devices)).fit(Model(), loader())
            logging.info("rank %d in %s", fitted.global_rank, os.getcwd())

        main()
        """,
    )
    code, output = run_python(tmp_path, path, "+devices=2", "hydra.job.chdir=true", "--config-dir", ".")
    assert code == 0, output
    (folder,) = tmp_path.glob("outputs/*/*")
    assert f"rank 0 in {folder}" in (folder / "app.log").read_text()
    assert f"rank 1 in {folder}" in (folder / "rank_1.log").read_text()


CLI_PARTS = """
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(torch.load("samples.pt"), batch_size=2)

    class Saving(Model):
        def on_fit_end(self):
            assert isinstance(self.trainer.strategy, LockstepStrategy)
            torch.save(self.weight.detach(), f"weight{self.global_rank}.pt")
    """
CLI_CONFIG = """
model: {class_path: parts.Saving}
data: {class_path: parts.Data}
trainer: {accelerator: cpu, devices: 2, max_epochs: 2, strategy: %s}
"""


@pytest.mark.parametrize("strategy", ["lockstep", "{class_path: lightning_lockstep.LockstepStrategy}"])
def test_lightning_cli_first_imports_the_package_in_its_config_folder(tmp_path, strategy):
    torch.save(torch.arange(23.0), tmp_path / "samples.pt")
    write_script(tmp_path / "parts.py", CLI_PARTS)
    (tmp_path / "main.py").write_text("from lightning.pytorch.cli import LightningCLI\nLightningCLI()\n")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/run.yaml").write_text(CLI_CONFIG % strategy)
    main = "main.py" if strategy == "lockstep" else tmp_path / "main.py"
    code, output = run_python(tmp_path, main, "fit", "--config", "configs/run.yaml")
    assert code == 0, output
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"weight{rank}.pt"), unbroken_weights())
    assert len(list(tmp_path.glob("lightning_logs/*/config.yaml"))) == 1


@pytest.mark.parametrize(
    ("typed", "shell", "at_import", "at_fit"),
    [
        ("../train.py", "other", "start/data", "other"),
        ("/train.py", "start", "start", "other"),
        ("/train.py", "start", ".", "start"),
        ("/train.py", "other", "start", "start/data"),
        ("/train.py", "other", "start/configs", "start"),
        ("/train.py", ".", "other", "start"),
    ],
)
def test_copies_start_where_the_command_was_typed(tmp_path, monkeypatch, typed, shell, at_import, at_fit):
    (tmp_path / at_fit).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / at_fit)
    monkeypatch.setenv("PWD", str(tmp_path / shell))
    monkeypatch.setattr(multiprocessing.process, "ORIGINAL_DIR", str(tmp_path / at_import))
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(tmp_path / "start" / typed)))
    monkeypatch.setattr(sys, "orig_argv", ["python", typed])
    monkeypatch.setattr(sys, "argv", [typed])
    assert situation.start_folder().rstrip("/") == str(tmp_path / "start")


def test_a_copy_that_dies_before_joining_is_named(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(
        "import os\n"
        "assert 'LOCAL_RANK' not in os.environ\n"
        "from tests.launch.jobs import *\n"
        "trainer().fit(Model(), loader())\n"
    )
    code, output = run_python(tmp_path, str(path))
    assert code == 1 and "Rank 1 exited with code 1 before it joined" in output.splitlines()[-1]


def test_code_without_a_file_gets_fresh_ranks_and_needs_no_hydra(tmp_path):
    program = (
        "from tests.launch.jobs import *; model = Model(lambda _: sys.modules['omegaconf'] and 1 / 0);"
        "trainer().fit(model, loader());"
        "torch.testing.assert_close(model.weight, unbroken_weights()); print('once')"
    )
    code, output = run_python(tmp_path, "-c", program, env=without_hydra(tmp_path))
    assert (code, output.splitlines().count("once")) == (0, 1), output


@pytest.mark.parametrize(("arguments", "position"), [(["-cn", "other", "+a=1", "--cfg", "job"], 3), (["-cn", "x"], 0)])
def test_hydras_overrides_stay_side_by_side(monkeypatch, arguments, position):
    with initialize(version_base=None):
        config = compose(overrides=["+a=1", "hydra.runtime.output_dir=/runs/one"], return_hydra_config=True)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", config)
    assert script._with_hydra_overrides(arguments, 1)[position] == "hydra.run.dir='/runs/one'"


def test_arguments_are_taken_from_before_the_script_edited_them(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-u", "train.py", "--mine", "--theirs"])
    monkeypatch.setattr(sys, "argv", ["train.py", "--theirs"])
    assert script._arguments() == ["--mine", "--theirs"]


def test_a_rank_zero_that_holds_the_gil_is_ended_by_the_rank_that_failed(tmp_path):
    body = """
        def in_step(model):
            if model.global_rank:
                time.sleep(0.5)
                raise ValueError("bad sample")
            hold_the_gil()

        trainer().fit(Model(in_step), loader())
        """
    code, output = run_python(tmp_path, write_script(tmp_path / "train.py", body))
    assert code != 0 and output.splitlines()[-1] == "Rank 1 raised ValueError: bad sample"
