"""Programs written against a release keep working, and the files that it stored keep opening."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from lightning_lockstep.experiments.result import Result
from tests.released.record import BySamples, ByWeight, fit, surface

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def stored(release, name):
    return json.loads((release / name).read_text())


def test_names_keep_their_members_bases_and_arguments(release):
    now = surface()["names"]
    for name, then in stored(release, "surface.json")["names"].items():
        assert set(then["members"]) <= set(now[name]["members"]), name
        assert set(then["bases"]) <= set(now[name]["bases"]), name
        arguments = now[name]["arguments"]
        assert {key: arguments.get(key) for key in then["arguments"]} == then["arguments"], name
        positional = [key for key, (kind, _) in then["arguments"].items() if kind.startswith("POSITIONAL")]
        assert list(arguments)[: len(positional)] == positional, name
        assert all(arguments[key][1] != "required" for key in arguments.keys() - then["arguments"].keys()), name


def test_strategy_strings_commands_and_config_keys_remain(release):
    now, then = surface(), stored(release, "surface.json")
    assert {name: now["strategies"].get(name) for name in then["strategies"]} == then["strategies"]
    assert set(then["commands"]) <= set(now["commands"])
    for file, keys in then["configs"].items():
        assert set(keys) <= set(now["configs"][file]), file


@pytest.mark.parametrize("kind", [BySamples, ByWeight])
@pytest.mark.parametrize("resumed", [True, False], ids=["from mid-window", "from the seed"])
def test_a_run_ends_where_the_release_s_did(release, kind, resumed):
    ending = fit(kind, seed=1, resume=release / f"{kind.__name__}.ckpt") if resumed else fit(kind, seed=0)
    expected = stored(release, "endings.json")[kind.__name__]
    assert ending["weights"] == pytest.approx(expected["weights"], abs=1e-10)
    # That release logged a loss with a weight by its samples, which docs/upgrading.md lists as corrected.
    for name in ["count"] if kind is ByWeight else ["count", "loss"]:
        assert [epoch[name] for epoch in ending["logged"]] == pytest.approx([e[name] for e in expected["logged"]])


def test_a_result_opens_whole(release):
    then, now = stored(release, "result.json"), asdict(Result.read(release))
    assert {key: now[key] for key in then.keys() - {"format"}} == {k: v for k, v in then.items() if k != "format"}
