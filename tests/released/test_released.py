"""Programs written against a release keep working, and the files that it stored keep opening."""

import json
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import pytest

from lightning_lockstep.experiments.result import Result
from tests.ranks import run_ranks
from tests.released import points
from tests.released.record import BySamples, ByWeight, WithoutDropout, describe, fit, settings

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def stored(release, name):
    return json.loads((release / name).read_text())


def test_names_keep_their_members_bases_and_arguments(release):
    for name, then in stored(release, "surface.json")["names"].items():
        now = describe(value := resolve_name(name))
        assert set(then["members"]) <= set(dir(value)), name
        assert set(then["bases"]) <= set(now["bases"]), name
        arguments = now["arguments"]
        assert {key: arguments.get(key) for key in then["arguments"]} == then["arguments"], name
        positional = [key for key, (kind, _) in then["arguments"].items() if kind.startswith("POSITIONAL")]
        assert list(arguments)[: len(positional)] == positional, name
        assert all(arguments[key][1] != "required" for key in arguments.keys() - then["arguments"].keys()), name


def test_strategy_strings_commands_and_config_keys_remain(release):
    now, then = settings(), stored(release, "surface.json")
    assert {name: now["strategies"].get(name) for name in then["strategies"]} == then["strategies"]
    assert set(then["commands"]) <= set(now["commands"])
    for file, keys in then["configs"].items():
        assert set(keys) <= set(now["configs"][file]), file


@pytest.mark.parametrize("kind", [BySamples, ByWeight])
def test_a_checkpoint_from_mid_window_finishes_its_epoch_as_in_the_release(release, kind):
    ending, *later = fit(kind, seed=1, resume=release / f"{kind.__name__}.ckpt")
    (expected,) = stored(release, "endings.json")[kind.__name__]
    assert ending["weights"] == pytest.approx(expected["weights"], abs=1e-10)
    assert [epoch["count"] for epoch in (ending, *later)] == [17] * 3
    # The second release logged a loss by its weight even if that was not its divisor, which the changelog lists.
    if (release.name, kind) != ("ae0dc63", ByWeight):
        assert ending["loss"] == pytest.approx(expected["loss"])


def test_a_checkpoint_from_each_kind_of_place_ends_as_an_unbroken_run(release):
    def work():
        return points.fit(), [points.fit(ckpt_path=release / f"{hook}.ckpt") for hook in points.PLACES]

    unbroken, resumed = run_ranks(work)[0]
    assert resumed == [pytest.approx(unbroken, abs=1e-12)] * len(points.PLACES)


def test_a_seeded_run_without_dropout_is_the_release_s(release):
    for epoch, expected in zip(
        fit(WithoutDropout, seed=0), stored(release, "endings.json")["WithoutDropout"], strict=True
    ):
        assert epoch.pop("weights") == pytest.approx(expected.pop("weights"), abs=1e-10)
        assert epoch == pytest.approx(expected)


def test_a_result_opens_whole(release):
    then, now = stored(release, "result.json"), asdict(Result.read(release))
    assert {key: now[key] for key in then.keys() - {"format"}} == {k: v for k, v in then.items() if k != "format"}
