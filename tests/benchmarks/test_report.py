from xml.etree import ElementTree

import pytest

from benchmarks import report
from benchmarks.record import Record, file_of, without_folders

GPU = {"device": "cuda", "model": "A GPU"}


def measured(suite, date="2026-01-01", **fields):
    return {"suite": suite, "run": {"date": date, "command": "", "commit": None, "versions": {"cuDNN": "9"}}, **fields}


def layer(name, ratio=None, **more):
    row = {"set": "dense", "name": name, "pass": "forward", "dtype": "float16", "layout": "nhwc", "batch": 2}
    times = {"ours": 1e-5, "peer": ratio * 1e-5, "ratio": ratio, "share": 0.5} if ratio else {}
    return measured("layers", **row | times | more)


@pytest.fixture
def record(tmp_path):
    return Record(tmp_path / "new" / "result.json", GPU)


def test_losses_and_failures_are_shown(record):
    record.add([layer("wins", 8), layer("loses", 0.5), layer("breaks", failure="no kernel")])
    text = report.results([record])
    assert "| dense, float16 | **2.00** (50%, 1 of 3 lost, 1 failed) |" in text
    assert "| dense, float16, loses, forward | A GPU | 10 | 5 | 0.50 |" in text


def test_networks_and_overheads(record):
    step = measured("training", name="net", ours=0.002, peer=0.005, ratio=2.5, others={"torch.compile": 0.004})
    record.add([step, measured("overheads", name="start", value=150, baseline=100, unit="ms", against="NumPy")])
    text = report.results([record])
    assert "| training: net | **2.50** (2 ms; torch.compile 2.00) |" in text and "faster in no row" in text
    assert "| start, against NumPy | 150 ms (1.50×) |" in text


def test_the_file_has_the_latest_of_each_row_and_only_their_runs(record):
    for row in (layer("a", 1), layer("a", 1 / 3, date="2026-03-01"), layer("a", 4, date="2026-02-01")):
        record.add([row])
    stored = Record(record.path)
    assert [row["ratio"] for row in stored.rows()] == [0.33333] and [run["date"] for run in stored.runs] == [
        "2026-03-01"
    ]
    with pytest.raises(ValueError, match="was measured on"):
        Record(record.path, GPU | {"model": "Another"})


def test_results_from_elsewhere_reach_their_machines_file_and_the_page(record, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    monkeypatch.setattr(report, "DOCS", tmp_path)
    (page := tmp_path / "performance.md").write_text("Prose\n<!-- results -->\nold\n<!-- end of results -->\nMethod")
    Record(tmp_path / "a-gpu.json", GPU).add([layer("a", 9), layer("b", 2)])
    record.add([layer("a", 8, date="2026-02-01")])
    assert report.main([str(record.path)]) == 0
    text = page.read_text()
    assert text.startswith("Prose") and text.endswith("Method") and "old" not in text and "**4.00**" in text


def test_the_chart_shows_a_loss_to_the_left(record):
    record.name = "a < b"
    record.add([layer(name, ratio) | {"suite": "drawn"} for name, ratio in (("a", 0.5), ("b", 2), ("c", 8))])
    svg = ElementTree.fromstring(report.picture([record]))
    loss, win, _ = (part for part in svg if part.tag.endswith("circle"))
    (bar,) = (box for box in svg if box.get("height") == "18")
    assert int(bar.get("x")) - int(loss.get("cx")) == int(bar.get("width")) == int(win.get("cx")) - int(bar.get("x"))
    assert loss.get("fill") != win.get("fill") and {"a < b", "2.00×"} <= {part.text for part in svg}


def test_the_manual_has_the_committed_results_and_each_file_its_machines_name():
    records = report.machines()
    assert [record.path.name for record in records] == [file_of(record.hardware) for record in records]
    for name, write in (("performance.md", report.page), ("speed.svg", report.picture)):
        assert (report.DOCS / name).read_text("utf-8") == write(records), "run `python -m benchmarks report`"


def test_folders_are_dropped_and_other_slashes_kept():
    kept = "--match 3x3/2 gemm/nhwc/6x64 benchmarks/results/a.json"
    assert (
        without_folders(f"--out /home/me/a.json --peer-from=/tmp/b.json {kept}")
        == f"--out a.json --peer-from=b.json {kept}"
    )
