"""`nox` runs the checks that CI runs, and `nox --list` shows the others."""

import json
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests", "wheel"]

TORCH = "torch==2.13.0"
PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, *more: str, group: str | None = None, torch: str = TORCH) -> None:
    tools = nox.project.dependency_groups(PROJECT, group) if group else []
    session.install(torch, "--editable", ".[experiments]", *tools, *more)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, and the direction of imports."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": "plugin"})


@nox.session
def tests(session: nox.Session) -> None:
    """Mypy on the source, then the tests and notebooks. With arguments after `--`, only pytest, which gets them."""
    install(session, group="test")
    if not session.posargs:
        session.run("mypy")  # here, since it needs torch, which takes minutes to install
    session.run("pytest", *session.posargs)


@nox.session(reuse_venv=False)
def wheel(session: nox.Session) -> None:
    """Build the wheel, install it, and run the command from another folder."""
    folder = Path(session.create_tmp()).resolve()
    session.install("build")
    session.run("python", "-m", "build", "--outdir", str(folder), silent=True)
    session.install(TORCH, f"{next(folder.glob('*.whl'))}[experiments]")
    session.chdir(folder)
    session.run("lockstep", "-m", "strategy=ddp,dp,dp_output", "hydra.sweep.dir=sweep")
    session.run("lockstep-report", "sweep", silent=True)
    session.run("lockstep", "experiment=rnn_parameter_server", "trainer.max_steps=5", silent=True)
    losses = [json.loads(path.read_text())["train_loss"] for path in folder.glob("sweep/*/result.json")]
    if len(losses) != 3 or max(losses) - min(losses) > 1e-3:
        session.error(f"The three strategies should end on one loss, but gave {losses}.")


@nox.session(reuse_venv=False)
def newest_torch(session: nox.Session) -> None:
    """The tests on the newest torch."""
    install(session, group="test", torch="torch")
    session.run("pytest", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmark, with all its peers. Run nothing else meanwhile."""
    install(session, "accelerate", "mpi4py", "mpich")
    session.run("python", "-m", "lightning_lockstep.experiments.benchmark", *session.posargs)


@nox.session
def chaos(session: nox.Session) -> None:
    """200 seeded faults at random ranks and moments."""
    install(session, group="test")
    session.run("python", "-m", "tests.chaos", *(session.posargs or ["--rounds", "200", "--seed", "0"]))
