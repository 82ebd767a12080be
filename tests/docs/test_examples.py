"""Every example in the manual runs and prints what its page shows. A page's examples run in order, in one folder."""

import os
import re
import runpy
import shlex
import sys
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

# The other pages' examples import the first program of this one.
TUTORIAL = ROOT / "docs/tutorial.md"

# A new interpreter spends seconds on imports, so a program runs on two forked ranks, as if under torchrun. These run
# otherwise: in a new interpreter with this exit code, or in one forked process that is no rank.
SCRIPTS = {"digits.py": 0, "faulty.py": 1}
ONE_PROCESS = {"language_model.py", "one_device.py", "check.py", "threads.py", "memory.py", "read_sweep.py"}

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
@pytest.mark.parametrize("page", sorted(set(PAGES) - {SWEEPS_PAGE, TUTORIAL}), ids=lambda page: page.stem)
def test_a_pages_examples_run(page, tmp_path):
    save(examples(TUTORIAL)[0], tmp_path)
    run_examples(page, tmp_path)


@pytest.mark.interpreters
@pytest.mark.timeout(360)
def test_the_tutorial_runs_and_its_fits_end_on_one_loss(tmp_path):
    printed = run_examples(TUTORIAL, tmp_path)
    one_device, *others = map(float, re.findall(r"Validation loss: ([\d.]+)", printed))
    assert others == pytest.approx([one_device] * 3, abs=1.1e-4)  # The last printed digit may be rounded either way.
    assert (tmp_path / "sweep/report.html").is_file()


def run_examples(page, folder):
    """Returns all that they printed."""
    assert not re.search("```|~~~", prose(page)), "a fence that is indented or left open hides an example"
    found = examples(page)
    shell = [example for example in found if example.language == "bash"]
    named_in_commands = {word for example in shell for words, _ in commands(example) for word in words}
    printed = []
    for example in found:
        if example.language == "bash":
            output = "".join(run_command(words, exit_code, folder) for words, exit_code in commands(example))
        elif example.language == "python" and example.file_name not in named_in_commands:
            output = run_program(save(example, folder))
        else:
            assert example.file_name, f"Nothing runs this block:\n{example.code}"
            save(example, folder)
            output = ""
        assert_shows(output, example.output)
        printed.append(output)
    return "".join(printed)


def save(example, folder):
    file = folder / (example.file_name or "example.py")
    file.write_text(example.code, encoding="utf-8")
    return file


def assert_shows(output, shown):
    """Lightning's own lines stand between those that a page shows. Times and losses depend on the machine."""

    def words(line):
        return re.sub(r"\d+\.\d+", "NUMBER", line).split()

    printed = map(words, output.splitlines())
    assert all(words(line) in printed for line in shown.splitlines()), output


def run_program(file):
    if file.name in SCRIPTS:
        code, output = run_python(file.parent, file.name)
        assert code == SCRIPTS[file.name], output
        return output.splitlines()[-1] if code else output  # A failure's cause must be the last line.
    is_rank = file.name not in ONE_PROCESS
    outcomes = try_ranks(partial(execute, file, is_rank), size=2 if is_rank else 1)
    for outcome in outcomes:
        assert outcome.exit_code == 0, f"{outcome.output}\n{outcome.error}"
    return outcomes[0].output


def execute(file, is_rank):
    os.chdir(file.parent)
    sys.path.insert(0, str(file.parent))
    if not is_rank:
        for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"):
            del os.environ[name]
    runpy.run_path(str(file), run_name="__main__")


def run_command(words, exit_code, folder):
    if any(words[: len(start.split())] == start.split() for start in RUN_ELSEWHERE):
        check_arguments(words)
        return ""
    is_ours = words[0] in ("lockstep", "lockstep-report") or any(word.endswith(".py") for word in words)
    assert is_ours, f"Nothing runs `{shlex.join(words)}`. Add it to RUN_ELSEWHERE."
    program = Path(sysconfig.get_path("scripts"), words[0])
    # Torchrun would otherwise go by the host's name. One thread each keeps the jobs quick on a busy machine.
    with running([program, *words[1:]], folder, env={"PET_LOCAL_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}) as process:
        code = process.wait(240)
    output = (folder / "log.txt").read_text()
    assert code == exit_code, output
    return output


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


def test_another_hydra_app_can_use_the_commands_config_groups(tmp_path):
    assert "`pkg://lightning_lockstep.conf`" in prose(SWEEPS_PAGE)
    config = "defaults: [{strategy: lockstep}, _self_]\nhydra: {searchpath: ['pkg://lightning_lockstep.conf']}"
    (tmp_path / "app.yaml").write_text(config)
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert isinstance(instantiate(compose("app").strategy), LockstepStrategy)


def nox_sessions():
    return set(re.findall(r"^@nox\.session.*\ndef (\w+)", (ROOT / "noxfile.py").read_text(), re.MULTILINE))
