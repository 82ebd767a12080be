import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_goes_into_the_wheel():
    """They are listed by hand, since `conf` lies outside the source root."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT / "plugin").parts) for path in ROOT.glob("plugin/**/__init__.py")}
    assert set(listed) == found | {"lightning_lockstep.conf"}
