"""The API reference, the table of options and the changelog are current."""

import inspect
import json
import re
from ast import literal_eval
from importlib import import_module
from pkgutil import resolve_name

import pytest
from lightning.pytorch.strategies import DDPStrategy

import lightning_lockstep
from lightning_lockstep import DataParallelStrategy, LockstepStrategy, ParameterServerStrategy, errors, gather, verify
from tests.docs.pages import ROOT, prose

PUBLIC_MODULES = ["", ".fabric", ".lightning_fabric", ".pytorch_lightning", ".experiments.data", ".experiments.models"]

# Each name in the reference, with the members that are shown for it. A strategy inherits them all from its mixin.
_ENTRY = re.compile(r"^::: (\S+)(?:\s+options:\s+inherited_members: (.+))?", re.M)
REFERENCE = {
    resolve_name(name): set(re.findall(r"\w+", members))
    for name, members in _ENTRY.findall(prose(ROOT / "docs/api.md"))
}


def test_the_reference_has_every_public_name():
    modules = [import_module(f"lightning_lockstep{name}") for name in PUBLIC_MODULES]
    public = {getattr(module, name) for module in modules for name in module.__all__}
    public |= {value for value in vars(errors).values() if inspect.isclass(value)}
    for surface in ROOT.glob("tests/released/*/surface.json"):
        public |= set(map(resolve_name, json.loads(surface.read_text())["names"]))
    assert public - REFERENCE.keys() == set()


def test_everything_in_the_reference_has_a_docstring():
    for value, members in REFERENCE.items():
        assert value.__doc__, value
        assert [name for name in members if not getattr(value, name).__doc__] == []


@pytest.mark.parametrize(
    "strategy", [LockstepStrategy, DataParallelStrategy, lightning_lockstep.fabric.LockstepStrategy]
)
def test_the_reference_shows_the_members_that_a_strategy_adds_to_lightnings(strategy):
    mixin, lightnings = strategy.__bases__
    added = {name for name in vars(mixin) if not name.startswith("_") and not hasattr(lightnings, name)}
    assert REFERENCE[strategy] == added - {"strategy_name"}


@pytest.mark.parametrize("value", [LockstepStrategy, DataParallelStrategy, ParameterServerStrategy, gather, verify])
def test_a_docstring_describes_every_argument_that_is_not_lightnings(value):
    described = set(re.findall(r"^ +\**(\w+): ", value.__doc__, re.M))
    assert own_defaults(value).keys() - described == set()


def test_the_table_of_options_has_each_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \|", prose(ROOT / "docs/options.md"), re.M)
    shown = {name: literal_eval(default) for name, default in rows}
    assert shown == {**own_defaults(LockstepStrategy), "start_method": "auto"}


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"^## (.+)", prose(ROOT / "CHANGELOG.md"), re.M)[0] == lightning_lockstep.__version__


def own_defaults(value):
    lightnings = inspect.signature(DDPStrategy).parameters
    parameters = inspect.signature(value).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name not in lightnings}
