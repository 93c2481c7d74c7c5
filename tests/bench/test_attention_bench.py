"""`turnout bench attention`: its rows, its floors, and that it notices a wrong output."""

import dataclasses
import json

import pytest
import torch
from typer.testing import CliRunner

import turnout
from turnout.bench import attention_workload
from turnout.bench.attention_workload import WORKS, Work, works_named
from turnout.bench.peers import attention as attention_peers
from turnout.cli import app

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TINY = {
    "mla-tiny": Work("mla", 2, 1, 100, 4),
    "sparse-grouped": Work("sparse_mla", 2, 2, 100, 4, cache="grouped", top_k=16),
    "v4-tiny": Work("sparse_mla", 2, 2, 100, 4, key_dim=512, cache="e8m0", top_k=16, window=8),
    "paged-decode": Work("attention", 3, 1, 70, 4, 2, 64, 64),
    "paged-fp8": Work("attention", 1, 3, 70, 4, 2, 64, 64, "e4m3"),
    "paged-prefill": Work("attention", 1, 40, 40, 4, 2, 64, 64),
    "indexer-tiny": Work("index_top_k", 2, 2, 100, 32, 1, 128, 0, "e4m3", 16),
}


@pytest.fixture
def run(monkeypatch, made_up_ceilings, tmp_path):
    monkeypatch.setattr("turnout.cli.bench_run.WORKS", TINY)
    monkeypatch.setattr(attention_workload, "WORKS", TINY)

    def invoke(arguments, device="cpu"):
        path = tmp_path / "bench.json"
        result = CliRunner().invoke(app, ["bench", "--device", device, "--json", str(path), *arguments])
        return result, {
            row["name"]: row for row in json.loads(path.read_text())["attention"]
        } if path.exists() else None

    return invoke


@pytest.mark.parametrize("device", DEVICES)
def test_reports_time_floor_error_and_peer(run, device, tmp_path):
    result, rows = run(["attention", "--plot", str(tmp_path / "times.svg")], device)
    assert result.exit_code == 0, (result.exception, result.stdout)
    assert list(rows) == list(TINY)
    for name, row in rows.items():
        assert name in result.stdout
        assert (1e-4 if name != "indexer-tiny" else 0) <= row["error"] <= row["tolerance"]
    for name in ("paged-decode", "paged-prefill"):
        assert 0 < rows[name]["peers"][0]["error"] < 1e-2
    assert rows["mla-tiny"]["floor_microseconds"] == pytest.approx(2 * 100 * 1152 / 1e3)
    assert 32 * 656 < rows["sparse-grouped"]["cache_bytes"] <= 64 * 656
    assert rows["paged-prefill"]["flops"] == 40 * 41 // 2 * 4 * 2 * 128
    assert "paged-prefill" in (tmp_path / "times.svg").read_text()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("mla-tiny", lambda call: {"kv_lens": call["kv_lens"] - 1}),
        ("sparse-grouped", lambda call: {"indices": call["indices"][:, 1:]}),
        ("v4-tiny", lambda call: {"extra_lengths": call["extra_lengths"] - 1}),
        ("v4-tiny", lambda _: {"sinks": None}),
        ("paged-prefill", lambda _: {"window": 39}),
        ("paged-decode", lambda _: {"out": None}),
        ("indexer-tiny", lambda call: {"weights": call["weights"].abs()}),
        ("indexer-tiny", lambda _: {"out": None}),
    ],
)
def test_a_wrong_output_fails_the_run(run, monkeypatch, name, spoil):
    real = TINY[name].function

    def spoiled(**call):
        real(**call | spoil(call))
        return call["out"]

    monkeypatch.setattr(turnout, TINY[name].operation, spoiled)
    result, _ = run([name, "--no-peers"])
    assert (result.exit_code, "FAILED" in result.stdout) == (1, True)


def test_a_kernel_that_only_attention_has_skips_the_indexer(run, monkeypatch):
    real = Work.kernel_names
    monkeypatch.setattr(
        Work, "kernel_names", lambda work, device: [] if work.is_indexer else real(work, device)
    )
    result, rows = run(["mla", "indexer", "--kernel", "generic", "--no-peers"])
    assert (result.exit_code, list(rows)) == (0, ["mla-tiny"])
    assert 'For indexer-tiny, there is no kernel "generic".' in result.stdout
    assert 'kernel is "fastest"' in str(run(["indexer", "--kernel", "fastest"])[0].exception)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["hopper", "paged"])
def test_hoppers_kernels_are_forced_by_their_family_or_their_own_name(run, kernel):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    result, rows = run(["attention", "--kernel", kernel, "--no-peers"], "cuda")
    assert result.exit_code == 0, result.exception
    assert rows["paged-prefill"]["kernel"] == "paged"
    assert list(rows) == [name for name in TINY if kernel == "hopper" or name.startswith("paged")]


def test_each_call_reads_the_next_copy(run, monkeypatch):
    seen, real = [], turnout.mla
    monkeypatch.setattr(
        turnout, "mla", lambda **call: (seen.append(call["cache"].data_ptr()), real(**call))[1]
    )
    run(["mla"])
    assert len(seen) == 16
    assert all(seen[call] != seen[call - 1] for call in range(1, 16))


def test_a_peer_that_fails_or_is_wrong_loses_only_its_own_figure(run, monkeypatch):
    def variants(work, calls):
        yield "zeros", lambda _: torch.zeros(3, 4, 64)
        yield "broken", lambda _: 1 / 0
        raise ImportError("no such kernel")

    monkeypatch.setattr(
        attention_peers, "PEERS", [dataclasses.replace(attention_peers.PEERS[0], variants=variants)]
    )
    result, rows = run(["paged-decode"])
    assert (result.exit_code, rows["paged-decode"]["peers"]) == (0, [])
    for note in ("zeros of SDPA was left out", "broken of SDPA failed: ZeroDivisionError", "no such kernel"):
        assert note in result.stdout


@pytest.mark.parametrize("option", ["--tokens 4", "--layer 0", "--format fp8"])
def test_options_for_moe_layers_are_refused(run, option):
    result, rows = run(["mla", *option.split()])
    assert f"{option.split()[0]} is for MoE layers" in str(result.exception)
    assert rows is None


def test_batch_invariant_reaches_the_timed_calls(run, monkeypatch):
    given, attention = set(), turnout.attention

    def recorded(**call):
        given.add(call.get("batch_invariant"))
        return attention(**call)

    monkeypatch.setattr(turnout, "attention", recorded)
    result, rows = run(["paged-prefill", "indexer", "--batch-invariant", "--no-peers"])
    assert (result.exit_code, given, list(rows)) == (0, {True}, ["paged-prefill"])
    assert rows["paged-prefill"]["work"]["batch_invariant"]
    assert "the indexer has no batch_invariant" in result.stdout


def test_names_and_sizes_of_the_real_rows():
    assert len(works_named("mla-h16")) == 5
    assert works_named("sparse-decode-h8") == ["sparse-decode-h8"]
    assert works_named("mla-h1") == []
    assert WORKS["paged-decode-d64"].cache_bytes({}) == 32 * 4096 * 8 * 64 * 2 * 2
    assert WORKS["sparse-decode-h128"].flops == 256 * 128 * 2048 * 2 * (576 + 512)


def test_which_peers_take_which_rows():
    def takers(name, device="cuda"):
        setting = WORKS[name], torch.device(device), torch.bfloat16
        return [peer.name for peer in attention_peers.PEERS if peer.applies(*setting)]

    assert takers("mla-h16-1x4k") == ["FlashMLA", "FlashAttention-3"]
    assert takers("paged-prefill-d64") == ["SDPA", "FlashAttention-3"]
    assert takers("sparse-decode-h8") == ["FlashMLA"]
    assert takers("paged-decode-fp8") == takers("indexer-prefill") == takers("mla-h16-1x4k", "cpu") == []
