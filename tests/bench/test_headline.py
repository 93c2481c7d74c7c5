"""benchmarks/headline.py and tables.py: the arithmetic behind the published ratios."""

import json
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "headline.py"
STORED = Path(__file__).with_name("fixtures") / "bench-v1.json"


def _run(cells, machine="card", error=1e-3, **changes):
    """Each cell is (tokens, Turnout's time, the floor, peers' times...)."""
    results = [
        {"tokens": tokens, "routing": "uniform", "microseconds": ours, "floor_microseconds": floor}
        | {"error": error, "tolerance": 6e-3}
        | {"peers": [{"name": f"peer{time}", "microseconds": time} for time in peers]}
        for tokens, ours, floor, *peers in cells
    ]
    layer = dict.fromkeys(("weights", "format", "dtype", "input_precision", "batch_invariant"))
    layer |= {"name": "layer", "results": results} | changes
    return {"format_version": 1, "machine": {"name": machine}, "layers": [layer]}


@pytest.fixture
def headline(monkeypatch, tmp_path, capsys):
    def call(*runs):
        paths = [tmp_path / f"{number}.json" for number in range(len(runs))]
        for path, run in zip(paths, runs, strict=True):
            path.write_text(json.dumps(run))
        monkeypatch.setattr(sys, "argv", ["", *map(str, paths), "--plot", str(tmp_path / "plot.svg")])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return call


def test_each_ratio_is_from_the_run_in_which_a_peer_did_best(headline, tmp_path):
    alone = _run([(1, 5, 5), (8, 5, 5), (32, 40, 5)])
    first, second = _run([(1, 10, 5, 90, 45), (8, 10, 5, 6)]), _run([(8, 20, 5, 10)])
    text = headline(alone, first, second)
    assert "25% of the floor over 3 cells" in text
    assert "1.50 times as fast as the best peer over the 2 that have one; behind in 1" in text
    assert "from 0.50 (layer at T = 8, peer10) to 4.50 (layer at T = 1, peer45)" in text
    assert "the best peer in the same run" in (tmp_path / "plot.svg").read_text()


def test_a_stored_run_and_a_later_one_share_cells_whatever_their_kernels_are_called(headline):
    """Release 0.1.0 wrote the stored file. It called every attention kernel for Hopper "hopper"."""
    old, new = (json.loads(STORED.read_text()) for _ in range(2))
    old["attention"][0]["kernel"], new["attention"][0]["kernel"] = "hopper", "decode"
    assert "from 4.06 (paged-tiny, SDPA)" in headline(old)
    new["attention"][0]["microseconds"] *= 2
    text = headline(old, new)
    assert "attention: 5% of the floor over 1 cells" in text
    assert "from 2.03 (paged-tiny, SDPA)" in text
    assert "from 7.79 (tiny-dense at T = 1, transformers)" in text


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"machine": "other"}, "one device"),
        ({"format": "int4"}, "differ in format"),
        ({"method": "flushed"}, "one method"),
        ({"error": 1}, "wrong output"),
    ],
)
def test_runs_that_do_not_compare_are_refused(headline, other, message):
    with pytest.raises(SystemExit, match=message):
        headline(_run([(1, 10, 5)]), _run([(8, 10, 5)], **other))


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return runpy.run_path(str(SCRIPT.with_name("tables.py")))


def test_the_peers_table_names_each_cell_that_is_behind(tables):
    text = tables["peer_summary"]([_run([(1, 10, 5, 90, 45), (8, 10, 5, 5), (32, 40, 5)])])
    assert "these 2 cells, Turnout is 1.50 times" in text
    assert text.endswith("behind in 1: layer at T = 8 (0.500, peer5).")
    assert tables["peer_summary"]([_run([(1, 10, 5, 11)])]).endswith("behind in none.")


def test_a_flush_is_set_against_separated_calls_and_a_sustained_time_against_a_burst(tables):
    times = {"burst": 10, "separated": 20, "flushed": 21, "sustained": 12}
    runs = [_run([(8, time, 5, 18)], method=method) for method, time in times.items()]
    assert tables["flushed_table"](runs).endswith("| `layer` | 21.0 (+5.0%) |")
    assert tables["sustained_table"](runs).endswith("| 8 | 10.0 | **12.0** | +20.0% | peer18 1.50 |")
