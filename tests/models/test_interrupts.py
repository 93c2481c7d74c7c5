"""A command that is stopped in the middle of a write leaves no partial file, and an older one whole."""

import signal
import tempfile
import time
from pathlib import Path

import pytest

from turnout.bench import random_model
from turnout.checkpoint import writer

pytestmark = pytest.mark.usefixtures("made_up_ceilings")


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def stop(request):
    """A signal stays ignored if it starts so, as in a shell's background job."""
    before = signal.signal(request.param, signal.SIG_DFL)
    yield request.param
    signal.signal(request.param, before)


def signal_after(monkeypatch, owner, name, number):
    real = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *given, **options: (real(*given, **options), signal.raise_signal(number))
    )


def test_quantize(cli, saved, tmp_path, monkeypatch, stop):
    source = saved("olmoe")[0]
    signal_after(monkeypatch, writer, "save_file", stop)
    status, out, err = cli("quantize", source, tmp_path / "out", "--device", "cpu")
    assert (status, out) == (128 + stop, "")
    assert "Traceback" not in err
    assert list(tmp_path.iterdir()) == []


def test_a_signal_outlasts_pytorchs_import(cli, saved, tmp_path, monkeypatch, stop):
    def swallow_it(*_):
        names = {"__name__": "torch", "signal": signal, "stop": stop}
        exec("try:\n  signal.raise_signal(stop)\nexcept BaseException:\n  pass", names)
        time.sleep(5)

    monkeypatch.setattr(writer._Writer, "write", swallow_it)
    assert cli("quantize", saved("olmoe")[0], tmp_path / "out", "--device", "cpu")[0] == 128 + stop


@pytest.mark.parametrize(
    ("command", "option", "file"),
    [
        ("bench", "--json", "times.json"),
        ("bench", "--plot", "times.svg"),
        ("tune", "--output", "tuning.json"),
    ],
)
def test_results(cli, saved, tmp_path, monkeypatch, stop, command, option, file):
    source, path = saved("olmoe")[0], tmp_path / file
    path.write_text("older")
    signal_after(monkeypatch, Path, "write_bytes", stop)
    alone = ["--no-peers"] if command == "bench" else []
    assert cli(command, source, "-t", 1, "--device", "cpu", *alone, option, path)[0] == 128 + stop
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "older")]


def test_the_files_of_a_random_model(cli, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setitem(
        random_model.MODELS, "tiny", {"num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 64}
    )
    signal_after(monkeypatch, random_model, "write_headers", stop)
    assert cli("bench", "--model", "tiny", "--device", "cpu")[0] == 128 + stop
    assert list(tmp_path.glob("tmp*")) == []
