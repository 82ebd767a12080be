import csv
import json
import sys
from html.parser import HTMLParser

import pytest

from lightning_lockstep.experiments import extra, report, report_command
from tests.experiments.results import monitored, result, said, save, step

ODD_TEXT = '=SUM(1) <b>"bold"</b> $\\oops{$ [/red]'


def simulated(*peaks):
    return {"peak_bytes": [peak * 10**6 for peak in peaks], "memory_source": "simulated"}


def test_the_verdict_follows_the_figures(tmp_path):
    text = said(
        tmp_path,
        result("ddp", 100, **simulated(40, 40)),
        result("dp", 200, **simulated(90, 20)),
        result("dp_output", 50, **simulated(20, 20, 80), output_device=2, busy_share=[0.9, 0.9, 0.25]),
    )
    assert "The loss curves coincide" in text
    assert "dp was fastest, at 200 samples a second: 2.00 times Lockstep, 4.00 times dp_output." in text
    assert "held 80.0 MB (simulated), leaving 20.0 MB on each computing device, and was idle 75%" in text
    assert text.endswith("Verdict: use dp for speed; use Lockstep if memory is short.")


def test_an_extra_device_is_not_advised_for_a_sliver_of_memory(tmp_path):
    jobs = result("ddp", **simulated(200, 200)), result("dp", **simulated(101, 9)), result("x", **simulated(9, 9, 100))
    assert said(tmp_path, *jobs).endswith("use dp if memory is short.")


@pytest.mark.parametrize(
    ("other", "sentence"),
    [
        ({"rate": 104}, "cannot tell them apart"),
        ({"loss_curve": [2.0, 1.01]}, "do not coincide: a and b differ by up to 0.01"),
        ({"loss_curve": [2.0, float("nan")]}, "do not coincide"),
        ({"loss_curve": [2.0]}, "do not coincide"),
        ({"seed": 1}, "not expected to coincide"),
        ({"error": "No such file."}, "1 of 2 jobs failed: b. Verdict: there is nothing to choose"),
        ({"rate": None}, "favour none"),
    ],
)
def test_the_verdict_claims_no_more_than_it_knows(tmp_path, other, sentence):
    assert sentence in said(tmp_path, result("a"), result("b", **other))


@pytest.mark.parametrize(
    ("hardware", "sentence"),
    [("cpu", "divide the same cores"), ("cuda", "different hardware: Lockstep replicas=4 ran on the CPU")],
)
def test_the_verdict_says_when_scaling_is_not_what_it_seems(tmp_path, hardware, sentence):
    jobs = [result("ddp", hardware=kind, overrides={"replicas": n}) for kind, n in ((hardware, "1"), ("cpu", "4"))]
    assert sentence in said(tmp_path, *jobs)


def test_charts_keep_words_whole_and_line_up_losses_by_samples(tmp_path):
    jobs = [
        result("ddp", batch_size=size, overrides={"trainer.precision": precision}, **simulated(1))
        for size, precision in ((8, "32-true"), (32, "bf16-mixed"))
    ]
    charts = report.figures(save(tmp_path, *jobs))
    assert charts["memory"].axes[0].get_xticklabels()[1].get_text() == "Lockstep\ntrainer.\nprecision=\nbf16-mixed"
    assert [list(line.get_xdata()) for line in charts["loss"].axes[0].lines] == [[8, 16], [32, 64]]


@pytest.mark.parametrize(("gaps", "rounding"), [([3e-5, 3e-4, 3e-3], True), ([3e-3, 3e-3, 3e-3], False)])
def test_only_curves_that_part_gradually_are_put_down_to_rounding(tmp_path, gaps, rounding):
    drifting = [1 + gap for gap in [1e-7] * 30 + gaps]
    text = said(tmp_path, result("a", loss_curve=[1.0] * 33), result("b", loss_curve=drifting))
    assert "do not coincide" in text
    assert ("for 30 batches and part gradually" in text) == rounding


def over(key, values, **common):
    return [result("ddp", overrides={key: value}, **common | figures) for value, figures in values.items()]


@pytest.mark.parametrize(
    ("jobs", "ending"),
    [
        (
            over(
                "lr", {"1": {"train_loss": 8.05, "rate": 200}, "0.1": {"train_loss": 0.64}, "9": {"train_loss": None}}
            ),
            "use Lockstep lr=0.1. By the last train loss, best first: Lockstep lr=0.1 (0.64), Lockstep lr=1 (8.05), "
            "Lockstep lr=9 (no finite value).",
        ),
        (
            over(
                "x",
                {
                    "a": monitored(0.9, "max"),
                    "b": monitored(0.899, "max", rate=200),
                    "c": monitored(0.5, "max", rate=300),
                },
            ),
            "use Lockstep x=b for speed. By the last score, best first: "
            "Lockstep x=a (0.9), Lockstep x=b (0.899), Lockstep x=c (0.5).",
        ),
        (
            over("seed", {"1": monitored(1), "2": monitored(2)}),
            "differ only in their seed or in keys that have no effect.",
        ),
        (over("trial", {"1": {}, "2": {"rate": 200}}, ignored_keys=["trial"]), "in keys that have no effect."),
        (
            [
                result(name, overrides={"seed": str(seed)}, **monitored(value + seed))
                for name, value in (("a", 1), ("b", 1.5))
                for seed in (0, 1)
            ],
            "use a or b for speed, as this run cannot tell them apart.",
        ),
        ([result("a", peak_bytes=[6_900_000]), result("b", 200, peak_bytes=[8_100_000])], "Verdict: use b for speed."),
    ],
)
def test_the_verdict_ranks_by_result_and_gives_no_advice_on_noise(tmp_path, jobs, ending):
    assert said(tmp_path, *jobs).endswith(ending)


def test_logged_metrics_are_in_the_table_the_csv_and_a_chart(tmp_path):
    logged = {"metrics": {"val_f1": 0.5, ODD_TEXT: 2.0}, "metric_curves": {"val_f1": [[3, 0.25], [6, 0.5]]}}
    comparison = save(tmp_path, result("ddp", **logged), result("dp"))
    report.write(comparison, tmp_path)
    table = report.table(comparison)
    assert (table.header[-2:], [row[-2] for row in table.rows]) == (["val_f1", ODD_TEXT], ["0.5", "-"])
    first, _ = csv.DictReader((tmp_path / "results.csv").read_text(encoding="utf-8").splitlines())
    assert (first["val_f1"], first[f"'{ODD_TEXT}"]) == ("0.5", "2.0")
    curve, bars = report.figures(comparison)["metrics"].axes
    assert (list(curve.lines[0].get_ydata()), bars.patches[0].get_width()) == ([0.25, 0.5], 2)


def test_rows_are_in_job_order_and_named_by_what_differs(tmp_path):
    sweep = [result("ddp", replicas=n, overrides={"replicas": str(n), "seed": "1"}) for n in range(1, 12)]
    comparison = save(tmp_path, *sweep)
    assert [row.label for row in comparison.rows] == [f"Lockstep replicas={n}" for n in range(1, 12)]
    assert list(report.figures(comparison)) == ["throughput", "loss", "scaling", "comparison"]


def test_step_times_are_stacked_by_rank_and_listed_in_the_csv(tmp_path):
    ours = result("ddp", step_times=[step(data=1, forward=2, waiting=4), step(forward=7)], busy_share=[0.3, 1.0])
    comparison = save(tmp_path, ours, result("lightning_ddp", step_times=[step(backward=8)] * 2))
    (axes,) = report.figures(comparison)["step_times"].axes
    bars = [(round(bar.get_x()), round(bar.get_width())) for bar in axes.patches if bar.get_width()]
    assert bars == [(0, 1), (1, 2), (0, 7), (3, 4), (0, 8), (0, 8)]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["Lockstep", "lightning_ddp *"]

    report.write(comparison, tmp_path)
    first, _ = csv.DictReader((tmp_path / "results.csv").read_text(encoding="utf-8").splitlines())
    assert (first["job"], first["strategy"], first["forward_s"]) == ("Lockstep", "ddp", "0.002 0.007")


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_command_rebuilds_a_report_in_which_text_stays_text(tmp_path, monkeypatch, capsys):
    save(
        tmp_path,
        result(ODD_TEXT, overrides={"note": ODD_TEXT}, **simulated(3, 1), busy_share=[1.0, 0.5]),
        result("dp", overrides={"note": "plain"}, error=ODD_TEXT),
    )
    (tmp_path / "scaling.png").write_bytes(b"from an earlier report")
    monkeypatch.setattr(sys, "argv", ["lockstep-report", str(tmp_path)])
    report_command.main()

    assert f"failed: {ODD_TEXT}" in capsys.readouterr().out
    charts = {file.stem for file in tmp_path.glob("*.png") if file.read_bytes().startswith(b"\x89PNG")}
    assert charts == {"throughput", "memory", "busy_share", "loss", "comparison"}
    assert not (tmp_path / "scaling.png").exists()
    page = Page(tmp_path / "report.html")
    assert "b" not in page.tags
    assert f"failed: {ODD_TEXT}" in page.text
    assert "peak MB (simulated)" in page.text
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 4
    first, second = csv.DictReader((tmp_path / "results.csv").read_text(encoding="utf-8").splitlines())
    assert first["strategy"] == first["note"] == second["error"] == f"'{ODD_TEXT}"
    assert (first["peak_bytes"], first["memory_source"]) == ("3000000 1000000", "simulated")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "strat', "cannot be read"),
        ("[]", "has format None"),
        ('{"format": 4}', "has format 4"),
        (json.dumps({"format": 1, "strategy": "dp", "peak_bytes": "many"}), "peak_bytes cannot be 'many'"),
    ],
)
def test_a_damaged_result_is_a_failed_row(tmp_path, content, message):
    save(tmp_path, result("ddp"), result("dp"))
    (tmp_path / "1" / "result.json").write_text(content)
    good, bad = report.table(report.load(tmp_path)).rows
    assert good[0] == "Lockstep"
    assert message in bad[1]


def test_the_command_names_a_folder_without_results_and_a_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lockstep-report", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"no result\.json under"):
        report_command.main()
    monkeypatch.setattr(extra, "find_spec", lambda module: None if module == "sklearn" else object())
    with pytest.raises(SystemExit, match=r"\[experiments\].*pip install scikit-learn"):
        report_command.main()
