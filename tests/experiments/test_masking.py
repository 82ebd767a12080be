"""Secrets stay out of everything that the command writes and prints."""

import json
import os
import sys

import pytest

from lightning_lockstep.experiments import masking, report
from tests.experiments.jobs import OWN_DATA
from tests.experiments.own import Regression
from tests.experiments.test_command import lockstep


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


class LogsIn(Regression):
    def __init__(self, api_key, password, is_refused=False):
        super().__init__()
        if is_refused:
            raise ValueError(f"{api_key} and {password} were refused")


class IsRefusedOnRank1(Regression):
    def __init__(self, api_key):
        super().__init__()
        self.api_key = api_key

    def training_step(self, batch, batch_idx):
        if self.global_rank == batch_idx == 1:
            raise ValueError(f"{self.api_key} was refused")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("model.api_key=abc seed=1", "model.api_key=*** seed=1"),
        ("HF_TOKEN='a b' db.password=1234", "HF_TOKEN=*** db.password=***"),
        ("{_target_:Comet,apiKey:abc,lr:0.1}", "{_target_:Comet,apiKey:***,lr:0.1}"),
        ("{'wandb_key': 'abc', 'lr': 1}", "{'wandb_key': ***, 'lr': 1}"),
        ("uri=postgresql://me:p@ss@host/db", "uri=postgresql://me:***@host/db"),
        ("https://host/x?sv=1&sig=a%2Fb&X-Amz-Signature=c", "https://host/x?sv=1&sig=***&X-Amz-Signature=***"),
        ("header='Bearer a.b'", "header='Bearer ***'"),
        (f"model.hub=hf_{'x' * 30}", "model.hub=***"),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(text, masked):
    assert masking.mask(text) == masking.mask(masked) == masked


def test_other_settings_stay_as_they_are():
    text = (
        "tokenizer=bpe max_tokens=512 pad_token=<pad> label_key=y d_key=64 author=me use_auth=false s3://a/b@1 task=x"
    )
    assert masking.mask(text) == text


def test_a_stored_result_is_reported_without_its_secrets(tmp_path):
    for number, error in enumerate([None, "ValueError: hunter-1 was refused"]):
        overrides = {"model.api_key": f"hunter-{number}", "data.url": "ftp://me:hunter-2@host", "model.lr": f"{number}"}
        (folder := tmp_path / f"model.api_key=hunter-{number}").mkdir()
        content = {"format": 2, "strategy": "ddp", "overrides": overrides, "error": error}
        (folder / "result.json").write_text(json.dumps(content))
    comparison = report.load(tmp_path)
    page = report.write(comparison, tmp_path).read_text()
    assert "model.api_key=***, data.url=ftp://me:***@host" in page
    assert [row.label for row in comparison.rows] == ["Lockstep model.lr=0", "Lockstep model.lr=1"]
    assert "hunter" not in page + (tmp_path / "results.csv").read_text() + repr(comparison)


@pytest.mark.timeout(360)
def test_only_hydras_own_files_keep_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter-from-the-environment")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    job = (
        f"strategy=single hardware=cpu trainer.max_epochs=1 simulate_memory=false {OWN_DATA} batch_size=4 "
        f"model._target_={__name__}.LogsIn +model.api_key=hunter-typed +model.password=${{oc.env:PASSWORD}} "
        "+unread_token=hunter-unread"
    )
    sweep = lockstep(tmp_path, f"-m {job} +model.is_refused=false,true hydra.sweep.dir=sweep")
    assert "*** and *** were refused" in (tmp_path / "sweep/results.csv").read_text(), sweep.stderr
    assert len(report.load(tmp_path / "sweep").finished) == 1
    assert "hunter" not in sweep.stdout + sweep.stderr
    files = [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]
    assert {file.name for file in files if file.parent.name != ".hydra"} == {"multirun.yaml"}


@pytest.mark.timeout(360)
@pytest.mark.parametrize("job", ["strategy=ddp", "-m strategy=lightning_ddp"])
def test_a_secret_in_another_ranks_error_is_not_printed(tmp_path, monkeypatch, job):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    done = lockstep(
        tmp_path,
        f"{job} replicas=2 hardware=cpu simulate_memory=false {OWN_DATA} batch_size=4 "
        f"model._target_={__name__}.IsRefusedOnRank1 +model.api_key=hunter-typed",
    )
    assert done.returncode == 1
    assert "ValueError: *** was refused" in done.stderr
    assert "hunter" not in done.stdout + done.stderr
