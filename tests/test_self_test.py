"""`turnout check --device`."""

import re

import pytest
import torch
from typer.testing import CliRunner

import turnout
from turnout.cli import app, self_test

OPERATIONS = {
    "route",
    "moe",
    "linear",
    "rms_norm",
    "rope_attention",
    "rope_write_mla",
    "attention",
    "mla",
    "sparse_mla",
    "index_top_k",
    "merge_attention",
    "write_kv_cache",
}


def check(*arguments):
    return CliRunner(env={"COLUMNS": "120"}).invoke(app, ["check", *arguments])


@pytest.mark.parametrize(
    ("device", "last_kernel"), [("cpu", "generic"), pytest.param("cuda", "portable", marks=pytest.mark.gpu)]
)
def test_every_operation_passes(device, last_kernel):
    result = check("--device", device)
    assert result.exit_code == 0, result.output
    assert set(re.findall(r"^ +(\w+) .* ok *$", result.output, re.MULTILINE)) == OPERATIONS
    assert len(re.findall(rf"^ +\w+ +{last_kernel} ", result.output, re.MULTILINE)) == 7


def test_a_wrong_kernel_is_named(monkeypatch):
    def spoiled(right):
        def call(*arguments, **options):
            return right(*arguments, **options).mul_(
                1.05 if options.get("kernel", "generic") == "generic" else 1
            )

        return call

    tabled, others = ("linear", "mla", "rope_attention"), ("rms_norm", "rope_write_mla")
    for name in (*tabled, *others):
        monkeypatch.setattr(turnout, name, spoiled(getattr(turnout, name)))
    monkeypatch.setattr(self_test, "_DTYPES", (torch.bfloat16,))
    monkeypatch.setattr(self_test, "_layers", lambda *_: {})
    result = check("--device", "cpu")
    assert result.exit_code == 1
    failed = set(re.findall(r"^ +(\w+) +(generic|) .* FAILED", result.output, re.MULTILINE))
    assert failed == {(name, "generic") for name in tabled} | {(name, "") for name in others}


def test_a_models_options_are_refused_without_one():
    assert "the self-test takes only --device" in str(check("--tp", "2").exception)
