"""benchmarks/serving.py, on a tiny gpt-oss."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from bench.test_model_decode import TINY

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.slow
def test_times_both_commands_and_fills_its_table(tmp_path, monkeypatch):
    path, config = tmp_path / "serving.json", json.dumps(TINY | {"vocab_size": 2000})
    options = ["--length", "8", "--device", "cpu", "--config", config]
    subprocess.run([sys.executable, BENCHMARKS / "serving.py", path, *options], check=True, timeout=200)
    monkeypatch.syspath_prepend(BENCHMARKS)
    tables = runpy.run_path(str(BENCHMARKS / "tables.py"))
    run = tables["read"](path)
    assert tables["serving_table"]([run]).count("| `turnout ") == 5
    greedy, sampled = (each["distinct_tokens"] for each in run["serving"] if each["streams"] == 32)
    assert 8 < greedy <= 32 * 8
    assert sampled > 100
