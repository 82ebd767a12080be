import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import lightning_lockstep

ROOT = Path(__file__).parents[1]


def test_every_module_and_config_goes_into_the_wheel(tmp_path):
    """`conf` lies outside the source root. The build runs on a copy, since it leaves files beside its sources."""
    for folder in ("plugin", "conf"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True, timeout=120)

    with zipfile.ZipFile(
        tmp_path / f"dist/lightning_lockstep-{lightning_lockstep.__version__}-py3-none-any.whl"
    ) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    code = {str(path.relative_to(ROOT / "plugin")) for path in ROOT.glob("plugin/**/*.py")}
    configs = {f"lightning_lockstep/{path.relative_to(ROOT)}" for path in ROOT.glob("conf/**/*.yaml")}
    assert shipped == code | configs | {"lightning_lockstep/py.typed", "lightning_lockstep/conf/__init__.py"}
