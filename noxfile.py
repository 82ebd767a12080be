"""`nox` runs the checks that CI runs, and `nox --list` shows the others."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import nox
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "docs", "tests", "wheel"]

TORCH = "torch==2.13.0"
OLDEST_TORCH = "torch==2.11.0"
OLDEST_LIGHTNING = ("lightning==2.5.0", "pytorch-lightning==2.5.0")
LITDATA = "litdata==0.2.78"
PROJECT = nox.project.load_toml("pyproject.toml")
TEST_TOOLS = nox.project.dependency_groups(PROJECT, "test")
# The extra worker fills the core of a test that waits. More would only bring the tests closer to their timeouts.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
IN_PARALLEL = (f"--numprocesses={min(CORES + 1, 8)}",)
SLURM_PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "ip", "unshare", "nsenter")
QUICK_FOLDERS = ("engine", "losses", "released", "adapters", "gradients", "metrics", "data", "programs")


def folder_of(environment: Path, kind: str) -> Path:
    """A virtual environment's "scripts" or "purelib"."""
    return Path(sysconfig.get_path(kind, "venv", {"base": str(environment)}))


def activate(session: nox.Session, environment: Path) -> None:
    """Have `session.run` use this environment, and nothing from the one that nox was started in."""
    session.env["PATH"] = f"{folder_of(environment, 'scripts')}{os.pathsep}{os.environ['PATH']}"
    session.env["VIRTUAL_ENV"] = str(environment)
    session.env["PYTHONPATH"] = None
    # Pip compiles nothing here, so the first import of a file must be allowed to store its bytecode.
    session.env["PYTHONDONTWRITEBYTECODE"] = None


def run(session: nox.Session, program: str, *arguments: str, silent: bool = False) -> str:
    """Run a program of the environment that was activated last."""
    path = folder_of(Path(session.env["VIRTUAL_ENV"]), "scripts") / program
    return str(session.run(str(path), *arguments, silent=silent))


@contextmanager
def running(session: nox.Session, program: str, *arguments: str) -> Iterator[None]:
    """Run a program beside the block, and wait for it afterwards. Its output is shown only if it fails."""
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(run, session, program, *arguments, silent=True)
        yield
        ended.result()


def fastest_python() -> str:
    """The system's build of this version of Python, if ours was built without optimizations, as pyenv's are.

    Distributions build theirs with them, which takes a fifth off the tests' time.
    """
    system = f"/usr/bin/python{sysconfig.get_python_version()}"
    if "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "") or not shutil.which(system):
        return sys.executable
    can_make_environments = subprocess.run([system, "-c", "import ensurepip"], capture_output=True).returncode == 0
    return system if can_make_environments else sys.executable


def use_tests_environment(session: nox.Session, name: str = "tests", versions: tuple[str, ...] = (TORCH,)) -> Path:
    """Activate an environment for the tests, which is made anew when it is stale.

    Most sessions share the default one, since torch is slow to install.
    """
    environment = session.cache_dir.parent.resolve() / name
    stamp = environment / "installed.json"
    python = fastest_python()
    version = subprocess.check_output([python, "-VV"], text=True)
    wanted = json.dumps([version, str(Path.cwd()), *versions, TEST_TOOLS, PROJECT["project"]])
    activate(session, environment)
    if not stamp.exists() or stamp.read_text() != wanted:
        session.run(python, "-m", "venv", "--clear", str(environment))
        # Most of the installed files are never imported, and compiling them all takes longer than installing them.
        requirements = (*versions, "--editable", ".[experiments]", *TEST_TOOLS)
        # Without --use-pep517, an old pip installs a source archive with no RECORD, which `link_dependencies` reads.
        run(session, "pip", "install", "--no-compile", "--use-pep517", *requirements, silent=True)
        set_transformers_apart(folder_of(environment, "purelib"))
        stamp.write_text(wanted)
    return environment


def set_transformers_apart(site_packages: Path) -> None:
    """Move it to a folder that only `tests/conftest.py` puts on the path.

    Torchmetrics imports transformers wherever it finds it. That adds a fifth to the start of each of the many
    interpreters that tests run, and nearly doubles mypy's time.
    """
    (apart := site_packages / "apart").mkdir()
    for path in [site_packages / "transformers", *site_packages.glob("transformers-*.dist-info")]:
        path.rename(apart / path.name)


def link_dependencies(requirements: list[str], source: Path, target: Path) -> None:
    """Link these distributions, and all that they require, from one site-packages into another."""
    installed = {canonicalize_name(found.name): found for found in metadata.distributions(path=[str(source)])}
    waiting, seen = [(text, "") for text in requirements], set()
    while waiting:
        text, extra = waiting.pop()
        requirement = Requirement(text)
        if (text, extra) in seen or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
            continue
        seen.add((text, extra))
        distribution = installed[canonicalize_name(requirement.name)]
        waiting += [(more, extra) for more in distribution.requires or [] for extra in ("", *requirement.extras)]
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (target / name).exists():
                (target / name).symlink_to(source / name)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, and the direction of imports."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": "plugin"})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into `site/`. A broken link, or a docstring that does not fit its signature, is an error."""
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """Mypy on the source, beside the tests and notebooks. With arguments after `--`, only pytest, which gets them."""
    use_tests_environment(session)
    if session.posargs:
        run(session, "pytest", *session.posargs)
        return
    with running(session, "mypy"):  # here, since it needs torch
        # This stores the bytecode of all that the tests import, which every worker would otherwise compile at once.
        run(session, "pytest", "--collect-only", "--quiet", silent=True)
        run(session, "pytest", *IN_PARALLEL, "--durations=10")


@nox.session(python=False)
def quick(session: nox.Session) -> None:
    """Ruff, and the tests of the training step that start no interpreter. For use between commits."""
    use_tests_environment(session)
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")
    folders = [str(folder) for name in QUICK_FOLDERS if (folder := Path("tests", name)).is_dir()]
    run(session, "pytest", *IN_PARALLEL, "-m", "not interpreters", *folders, *session.posargs)


@nox.session(python=False)
def wheel(session: nox.Session) -> None:
    """Build the wheel, install it, and run the command from another folder."""
    tests_environment = use_tests_environment(session)
    with tempfile.TemporaryDirectory(prefix="lockstep-wheel-") as name:
        folder = Path(name).resolve()
        install_wheel(session, folder, tests_environment)
        # Two programs run at once, and OpenMP's idle threads would spin on the core that the other one needs.
        session.env["OMP_WAIT_POLICY"] = "PASSIVE"
        served_job = ("lockstep", "experiment=rnn_parameter_server", "trainer.max_steps=5")
        with session.chdir(folder), running(session, *served_job):
            run(session, "lockstep", "-m", "strategy=ddp,dp,dp_output", "hydra.sweep.dir=sweep")
            run(session, "lockstep-report", "sweep", silent=True)
        losses = [json.loads(path.read_text())["train_loss"] for path in folder.glob("sweep/*/result.json")]
    if len(losses) != 3 or max(losses) - min(losses) > 1e-3:
        session.error(f"The three strategies should end on one loss, but gave {losses}.")


def install_wheel(session: nox.Session, folder: Path, lender: Path) -> None:
    """Activate a new environment in `folder` that holds the wheel and what it declares, and nothing else.

    The dependencies are borrowed one by one, so the editable install and the test tools stay out of sight.
    """
    environment = folder / "environment"
    run(session, "python", "-m", "build", "--outdir", str(folder), silent=True)
    run(session, "python", "-m", "venv", "--without-pip", str(environment))
    declared = [*PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"]["experiments"]]
    link_dependencies(declared, folder_of(lender, "purelib"), folder_of(environment, "purelib"))
    python, built = folder_of(environment, "scripts") / "python", next(folder.glob("*.whl"))
    run(session, "pip", "--python", str(python), "install", "--no-index", f"{built}[experiments]", silent=True)
    activate(session, environment)
    with session.chdir(folder):
        where = "import importlib.util; print(importlib.util.find_spec('lightning_lockstep').origin)"
        origin = run(session, "python", "-c", where, silent=True).strip()
    if not Path(origin).resolve().is_relative_to(environment):
        session.error(f"The package should come from the wheel, but comes from {origin}.")


@nox.session(python=False)
def newest_torch(session: nox.Session) -> None:
    """The tests on the newest torch."""
    use_tests_environment(session, "newest_torch", ("torch",))
    run(session, "pip", "install", "--no-compile", "--upgrade", "torch", silent=True)
    run(session, "pytest", *(session.posargs or IN_PARALLEL))


@nox.session(python=False)
def oldest_torch(session: nox.Session) -> None:
    """The tests on the oldest torch that pyproject.toml allows."""
    use_tests_environment(session, "oldest_torch", (OLDEST_TORCH,))
    run(session, "pytest", *(session.posargs or IN_PARALLEL))


@nox.session(python=False)
def oldest_lightning(session: nox.Session) -> None:
    """The tests on the oldest Lightning that pyproject.toml allows, with the oldest torch, which is nearest in age."""
    use_tests_environment(session, "oldest_lightning", (OLDEST_TORCH, *OLDEST_LIGHTNING))
    run(session, "pytest", *(session.posargs or IN_PARALLEL))


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmark, with all its peers. Run nothing else meanwhile."""
    session.install(TORCH, "--editable", ".[experiments]", "accelerate", "mpi4py", "mpich", "transformers")
    session.run("python", "-m", "lightning_lockstep.experiments.benchmark", *session.posargs)


@nox.session(python=False)
def chaos(session: nox.Session) -> None:
    """Seeded faults that must stop the job or that it must outlive, stops at every hook, and torchrun's restarts."""
    use_tests_environment(session)
    run(session, "python", "-m", "tests.chaos", *session.posargs)
    if not session.posargs:
        run(session, "python", "-m", "tests.chaos.survival")
        run(session, "python", "-m", "tests.chaos.resume")
        run(session, "python", "-m", "tests.chaos.elastic")


@nox.session(python=False)
def slurm(session: nox.Session) -> None:
    """Start, requeue, resume and cancel jobs on a real SLURM, which the tests start on loopback. It needs root."""
    if sys.platform != "linux" or os.geteuid() != 0:
        session.error("SLURM's daemons and their network namespace need root on Linux")
    if missing := [name for name in SLURM_PROGRAMS if not shutil.which(name)]:
        session.error(
            f"Not on the PATH: {', '.join(missing)}. On Debian, run "
            "`apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2 util-linux`"
        )
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        session.error("Could not make a network namespace. In a container, that needs CAP_SYS_ADMIN and CAP_NET_ADMIN")
    use_tests_environment(session)
    run(session, "pytest", "tests/slurm", *session.posargs)


@nox.session
def libraries(session: nox.Session) -> None:
    """A short job in each library of docs/switching.md, on two ranks and in one process."""
    wanted = [TORCH, *PROJECT["project"]["dependencies"], *nox.project.dependency_groups(PROJECT, "libraries")]
    session.install("--no-compile", *wanted)
    # It requires torchvision, which it needs only for images. The group holds the rest of what it requires.
    session.install("--no-compile", "--no-deps", LITDATA)
    # The package is not installed, so that one environment serves several checkouts. The clone's root comes first
    # on the path too, since one of the libraries installs a package named `tests`.
    path = os.pathsep.join(str(Path(folder).resolve()) for folder in ("plugin", "."))
    env = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": None}
    session.run("pytest", "tests/libraries", *session.posargs, env=env)
