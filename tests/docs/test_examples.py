"""Every example in the manual runs and prints what its page shows. A page's examples run in order, in one folder."""

import os
import re
import runpy
import shlex
import sysconfig
from functools import partial
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.utils import instantiate

from lightning_lockstep import LockstepStrategy
from lightning_lockstep.experiments.benchmark import command as benchmark
from tests.docs.pages import PAGES, ROOT, anchors, commands, examples, prose, relative_links
from tests.launch.jobs import run_python, running
from tests.ranks import try_ranks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

# A new interpreter spends seconds on imports, so a program runs on two forked ranks, as if under torchrun. These pages'
# programs run otherwise: as `python example.py` with this exit code, or in one forked process that is no rank.
SCRIPTS = {"README": 0, "troubleshooting": 1}
ONE_PROCESS = {"architecture", "choosing", "data-parallel", "notebooks", "sweeps", "verify"}

# This page's examples read a sweep's results, so tests/experiments/test_command.py runs them after its own sweep.
SWEEPS_PAGE = ROOT / "docs/sweeps.md"

# The commands that do not run here, by how they begin, and what runs them instead.
RUN_ELSEWHERE = {
    "python3 -m venv": ".ci/run",
    ".venv/bin/pip install": ".ci/run",  # and `nox -s wheel` installs the package
    ".venv/bin/nox": ".ci/run",
    "source .venv/bin/activate": ".ci/run",  # which calls the same nox by its path
    "nox": ".ci/run",  # the default sessions; the others are run by hand
    ".venv/bin/lockstep -m strategy=ddp,dp,dp_output": "nox -s wheel",
    "lockstep -m strategy=ddp,dp,dp_output": "tests/experiments/test_command.py",  # with more strategies
    "lockstep -m experiment=large_output": "tests/experiments/test_command.py",  # with a smaller model
    "python -m tests.gpu": "tests/gpu/test_command.py",  # with --simulated
    "python -m lightning_lockstep.experiments.benchmark": "nox -s bench",
    "srun": "nox -s slurm",
}


@each_page
def test_a_pages_links_and_nox_sessions_exist(page):
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    assert set(re.findall(r"nox -s (\w+)", page.read_text(encoding="utf-8"))) <= nox_sessions()


def test_the_readme_links_to_every_page():
    assert {ROOT / link.partition("#")[0] for link in relative_links(PAGES[0])} >= set(PAGES[1:])


def test_what_runs_the_other_commands_exists():
    for runner in RUN_ELSEWHERE.values():
        assert runner.removeprefix("nox -s ") in nox_sessions() or (ROOT / runner).is_file(), runner
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] + "\n" in [example.code for example in examples(PAGES[0])]


@pytest.mark.interpreters
@pytest.mark.timeout(360)
@pytest.mark.parametrize("page", [page for page in PAGES if page != SWEEPS_PAGE], ids=lambda page: page.stem)
def test_a_pages_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


def run_examples(page, folder):
    assert not re.search("```|~~~", prose(page)), "a fence that is indented or left open hides an example"
    for example in examples(page):
        if example.language == "python":
            run_program(page.stem, example, folder)
        elif example.language == "bash":
            for words in commands(example):
                run_command(words, folder)
        elif example.language == "yaml":
            run_config(example, folder)
        else:
            pytest.fail(f"Nothing runs this block:\n{example.code}")


def run_program(page_name, example, folder):
    named = re.match(r"# (\w+\.py)\n", example.code)
    file = folder / (named[1] if named else "example.py")
    file.write_text(example.code, encoding="utf-8")
    if page_name in SCRIPTS:
        code, output = run_python(folder, file.name)
        assert code == SCRIPTS[page_name], output
        assert output.endswith(example.output)
        return
    is_rank = page_name not in ONE_PROCESS
    outcomes = try_ranks(partial(execute, file, is_rank), size=2 if is_rank else 1)
    for outcome in outcomes:
        assert outcome.exit_code == 0, f"{outcome.output}\n{outcome.error}"
    # Lightning's own lines, and its progress bar, stand between those that the page shows.
    printed = iter(line.strip() for line in outcomes[0].output.splitlines())
    assert all(line in printed for line in example.output.splitlines()), outcomes[0].output


def execute(file, is_rank):
    os.chdir(file.parent)
    if not is_rank:
        for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"):
            del os.environ[name]
    runpy.run_path(str(file), run_name="__main__")


def run_command(words, folder):
    if any(words[: len(start.split())] == start.split() for start in RUN_ELSEWHERE):
        check_arguments(words)
        return
    is_ours = words[0] in ("lockstep", "lockstep-report") or words[-1].endswith(".py")
    assert is_ours, f"Nothing runs `{shlex.join(words)}`. Add it to RUN_ELSEWHERE."
    program = Path(sysconfig.get_path("scripts"), words[0])
    # Torchrun would otherwise go by the host's name. One thread each keeps the jobs quick on a busy machine.
    with running([program, *words[1:]], folder, env={"PET_LOCAL_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}) as process:
        assert process.wait(240) == 0, (folder / "log.txt").read_text()


def check_arguments(words):
    match [Path(words[0]).name, *words[1:]]:
        case ["python", "-m", "lightning_lockstep.experiments.benchmark", *arguments]:
            benchmark._parser().parse_args(arguments)
        case ["python", "-m", "tests.gpu", *arguments]:
            source = (ROOT / "tests/gpu/__main__.py").read_text()
            assert all(f'add_argument("{argument}"' in source for argument in arguments if argument.startswith("-"))
            assert all((ROOT / f"tests/gpu/test_{name}.py").exists() for name in arguments if not name.startswith("-"))
        case ["lockstep", "-m", *overrides]:
            with initialize_config_module("lightning_lockstep.conf", version_base="1.3"):
                for override in OverridesParser.create().parse_overrides(overrides):
                    if override.is_sweep_override():
                        fixed = [text for text in overrides if "," not in text]
                        for value in override.sweep_iterator(Transformer.str):
                            compose("config", [*fixed, f"{override.key_or_group}={value}"])


def run_config(example, folder):
    (folder / "app.yaml").write_text(example.code, encoding="utf-8")
    with initialize_config_dir(str(folder), version_base="1.3"):
        assert isinstance(instantiate(compose("app").strategy), LockstepStrategy)


def nox_sessions():
    return set(re.findall(r"^@nox\.session.*\ndef (\w+)", (ROOT / "noxfile.py").read_text(), re.MULTILINE))
