import functools
import signal
import sys

import pytest

from turnout.cli import main


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(family, **config) -> (the folder that transformers saved, its model). Do not change either."""
    from models.support import make_model

    @functools.cache
    def save(family, **overrides):
        model, folder = make_model(family, **overrides), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return folder, model

    return save


@pytest.fixture(scope="session")
def quantized(saved, tmp_path_factory):
    """quantized(name) -> (a checkpoint of `CHECKPOINTS`, its twin as a stock model in float64)."""
    from models.quantized import CHECKPOINTS
    from models.support import load_stock

    @functools.cache
    def make(name):
        folder, twin = CHECKPOINTS[name][1](saved, tmp_path_factory.mktemp(name))
        return folder, load_stock(twin)

    return make


@pytest.fixture
def cli(monkeypatch, capsys):
    """cli(*arguments) -> (status, output, errors), through `main` as the shell calls it."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["turnout", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.setenv("COLUMNS", "120")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield call
    for number, handler in handlers.items():
        signal.signal(number, handler)
