"""`turnout bench`: its arithmetic, its inputs, and what it reports."""

import dataclasses
import json
import statistics
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import turnout
from turnout.bench import machine, measure, shapes, timing, workload
from turnout.bench.attention_workload import WORKS, Work
from turnout.bench.peers import block_fp8, vllm_layer, vllm_triton
from turnout.bench.peers import moe as gpu_peers
from turnout.bench.peers import transformers as stock
from turnout.bench.shapes import SHAPES
from turnout.cli import app

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
H100 = machine.Machine("H100", 50 * 2**20, "stated", 3196e9, 837e12, 1486e12)
TINY = {
    "tiny-oss": shapes.Shape(8, 2, 128, 160, "mxfp4", gpt_oss=True),
    "tiny-dense": shapes.Shape(8, 2, 128, 160),
    "tiny-deepseek": dataclasses.replace(shapes.SHAPES["deepseek-v3-tp8"], experts=32, hidden=256),
}


@pytest.fixture
def run(monkeypatch, made_up_ceilings, tmp_path):
    """Runs the command on tiny shapes and made-up ceilings, and returns its result and its JSON."""
    monkeypatch.setattr(shapes, "SHAPES", TINY)

    def invoke(arguments, device="cpu"):
        path = tmp_path / "bench.json"
        result = CliRunner().invoke(app, ["bench", "--device", device, "--json", str(path), *arguments])
        return result, json.loads(path.read_text()) if path.exists() else None

    return invoke


def _layer(name):
    return TINY[name].layer(name, torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
def test_reports_time_floor_error_and_peer(run, device, tmp_path):
    plot = tmp_path / "times.png"
    result, document = run([*TINY, "-t", "1,64", "--plot", str(plot)], device)
    assert result.exit_code == 0, result.exception
    assert document["format_version"] == 1
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert [layer["name"] for layer in document["layers"]] == list(TINY)
    for layer in document["layers"]:
        assert layer["name"] in result.stdout
        for row in layer["results"]:
            assert row["microseconds"] == pytest.approx(statistics.median(row["replays"]))
            assert 1e-4 < row["error"] <= row["tolerance"]
            assert (row["host_microseconds"] is None) == (device == "cpu")
            # The peer computes the same layer.
            assert 0 < row["peers"][0]["error"] < 2e-2
    layer = document["layers"][0]
    one, many = layer["results"]
    expert_bytes = 3 * 128 * 160 * 17 / 32 + 2 * (320 + 128)
    assert layer["weight_bytes"] == 8 * expert_bytes
    assert one["peers"][0]["weight_bytes"] == 8 * 2 * (3 * 128 * 160 + 320 + 128)
    assert one["floor_microseconds"] == pytest.approx(2 * expert_bytes / 1e3)
    assert many["floor_microseconds"] == pytest.approx(8 * expert_bytes / 1e3, rel=0.02)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["dense", "mxfp4", "fp8", "nvfp4", "int4"])
def test_any_format_and_input_precision(run, device, format):
    for precision in ("native", "fp8-static"):
        arguments = [
            "tiny-dense",
            "-t",
            "3",
            "--no-peers",
            "--format",
            format,
            "--input-precision",
            precision,
        ]
        result, document = run(arguments, device)
        (layer,) = document["layers"]
        assert (result.exit_code, layer["format"], layer["input_precision"]) == (0, format, precision)


@pytest.mark.parametrize("device", DEVICES)
def test_an_expert_parallel_rank(run, monkeypatch, device):
    rank = dataclasses.replace(
        SHAPES["kimi-k2-ep8"], experts=4, global_experts=32, hidden=128, intermediate=128
    )
    monkeypatch.setitem(TINY, "rank", rank)
    result, document = run(["rank", "-t", "1,64"], device)
    assert result.exit_code == 0, result.exception
    one, many = document["layers"][0]["results"]
    assert 0.3 < one["experts_touched"] < 2
    assert many["experts_touched"] == 4
    assert 1e-4 < many["error"] <= many["tolerance"]
    assert _layer("rank").flops(10) == 2 * 10 * 3 * 128 * 128


def test_the_fastest_right_variant_of_a_chosen_peer_is_reported(run, monkeypatch):
    def prepare(copies, top_k):
        def variants(calls):
            def right(number):
                return turnout.moe(calls[number].x, copies[0], *calls[number].choices)

            yield "slow", lambda number: (time.sleep(0.02), right(number))[1]
            yield "quick", right
            yield "wrong", lambda number: calls[number].x

        return variants

    peers = [gpu_peers.Peer(name, ("torch",), lambda _: True, prepare) for name in ("one", "other")]
    monkeypatch.setattr(gpu_peers, "PEERS", peers)
    monkeypatch.setattr(gpu_peers, "applicable", lambda *_: peers)
    options = "--peer other --routing uniform --routing zipf"
    result, document = run(["tiny-oss", "-t", "2", *options.split()])
    rows = document["layers"][0]["results"]
    timed = [(row["routing"], peer["name"], peer["variant"]) for row in rows for peer in row["peers"]]
    assert timed == [("uniform", "other", "quick"), ("zipf", "other", "quick")]
    assert "wrong of other was left out" in result.stdout


def test_a_peer_that_compiles_for_long_runs_only_if_named(run, monkeypatch):
    def prepare(copies, top_k):
        return lambda calls: iter(
            [("only", lambda number: turnout.moe(calls[number].x, copies[0], *calls[number].choices))]
        )

    peers = [
        gpu_peers.Peer(name, ("torch",), lambda _: True, prepare, by_default=name == "quick")
        for name in ("quick", "slow")
    ]
    monkeypatch.setattr(gpu_peers, "PEERS", peers)
    monkeypatch.setattr(gpu_peers, "applicable", lambda *_: peers)
    for options, expected in (([], {"quick"}), (["--peer", "slow"], {"slow"})):
        _, document = run(["tiny-oss", "-t", "2", *options])
        timed = {peer["name"] for peer in document["layers"][0]["results"][0]["peers"]}
        assert timed - {"transformers"} == expected


def test_which_peers_take_which_shapes():
    layers = {name: shape.layer(name, torch.device("meta"), torch.bfloat16) for name, shape in SHAPES.items()}
    takers = {name: [peer.name for peer in gpu_peers.PEERS if peer.applies(layers[name])] for name in layers}
    mxfp4 = ["triton_kernels", "Marlin", "Humming", "FlashInfer"]
    dense = ["vLLM-Triton", "SonicMoE", "FlashInfer-CuTe", "FlashInfer"]
    assert takers["deepseek-v4-flash"] == ["triton_kernels", "Marlin", "Humming", "Humming-FP8", "FlashInfer"]
    assert takers["gpt-oss-120b"] == takers["gpt-oss-120b-tp8"] == mxfp4
    assert takers["qwen3-30b"] == takers["mixtral-8x7b"] == takers["qwen3.5-35b"] == dense
    fp8 = ["vLLM-Triton", "DeepGEMM", "HPC-Ops", "Humming-FP8", "Humming-FP8-per-token", "FlashInfer"]
    assert takers["deepseek-v3-tp8"] == takers["glm-5-tp8"] == takers["deepseek-v3-32e"] == fp8


def test_fp8_inputs_meet_only_peers_with_fp8_inputs():
    def takers(name, *options):
        layer = SHAPES[name].but(*options).layer(name, torch.device("meta"), torch.bfloat16)
        return [peer.name for peer in gpu_peers.PEERS if peer.applies(layer)]

    humming = ["Humming-FP8", "Humming-FP8-per-token"]
    assert takers("gpt-oss-120b", None, "fp8") == takers("deepseek-v4-flash", None, "fp8") == humming
    assert takers("gpt-oss-120b", None, "fp8-static") == takers("qwen3.5-35b", "fp8") == []
    assert {*takers("qwen3.5-35b", "fp8", "fp8")} - {*takers("qwen3-30b", "fp8", "fp8")} == {"MonoMoE"}


@pytest.mark.parametrize(
    ("slots_per_expert", "is_fp8", "tuned"),
    [
        (1 / 16, False, (16, 64, 64, 1, 4, 5)),
        (2, False, (16, 32, 128, 1, 4, 2)),
        (32, False, (64, 128, 64, 1, 4, 3)),
        (256, False, (128, 256, 64, 16, 8, 4)),
        (16, True, (16, 128, 128, 1, 4, 3)),
        (128, True, (64, 128, 128, 16, 4, 3)),
    ],
)
def test_the_search_of_vllms_tiles_holds_those_that_vllm_found(slots_per_expert, is_fp8, tuned):
    """From its tuned files for the H100 and the H200."""
    tilings = [tuple(each.values()) for each in vllm_triton.grid(slots_per_expert, is_fp8)]
    assert tuned in tilings
    assert len(set(tilings)) == len(tilings) <= 50


def test_rounded_logits_choose_the_same_experts():
    layer = _layer("tiny-dense")
    call = workload.Call(layer, torch.zeros(1, 128), torch.tensor([[0, 2, 0, 2.001, 0, 3, 0, 0]]))
    assert sorted(turnout.route(call.logits.bfloat16(), 2)[0][0].tolist()) == [1, 5]
    ids, gates = turnout.route(block_fp8.untied_logits(call), 2)
    assert ids.tolist() == [[5, 3]]
    torch.testing.assert_close(gates, torch.tensor([[0.731, 0.269]]), atol=1e-3, rtol=0)


def test_int4_in_groups_of_32():
    layers = [
        SHAPES["gpt-oss-20b"].but(name).layer("", torch.device("meta"), torch.bfloat16)
        for name in ("int4", "int4-g32")
    ]
    assert [layer.experts.down.scales.shape[2] for layer in layers] == [2880 // 64, 2880 // 32]
    assert [layer.weights for layer in layers] == ["random", "random, groups of 32"]


def test_gate_and_up_are_padded_apart_in_vllms_layer():
    padded = torch.full((1, 4, 2), 9.0)
    vllm_layer._fill(padded, torch.tensor([[[1.0], [2.0]]]), halves=2)
    assert padded.tolist() == [[[1, 0], [0, 0], [2, 0], [0, 0]]]


def _keys(value, path=""):
    """The path of every key in a JSON document."""
    if isinstance(value, dict):
        return {path}.union(*(_keys(each, f"{path}/{key}") for key, each in value.items()))
    return {path}.union(*(_keys(each, path) for each in (value if isinstance(value, list) else ())))


def test_a_reader_of_version_1_finds_all_its_keys(run, monkeypatch):
    """Release 0.1.0 wrote the stored file."""
    monkeypatch.setitem(WORKS, "paged-tiny", Work("attention", 3, 1, 70, 4, 2, 64, 64))
    _, document = run(["tiny-dense", "paged-tiny", "-t", "1"])
    stored = _keys(json.loads((Path(__file__).with_name("fixtures") / "bench-v1.json").read_text()))
    assert {"/layers/results/peers/variant", "/attention/work/kv_heads"} <= stored <= _keys(document)
    assert document["format_version"] == 1


def test_a_run_that_is_stopped_keeps_what_it_measured(run, monkeypatch):
    real = measure.Bench.measure
    monkeypatch.setattr(
        measure.Bench,
        "measure",
        lambda bench, tokens, *rest: sys.exit(143) if tokens > 2 else real(bench, tokens, *rest),
    )
    result, document = run(["tiny-oss", "-t", "1,2,3", "--no-peers"])
    assert (result.exit_code, result.stdout.count("uniform")) == (143, 2)
    assert [row["tokens"] for row in document["layers"][0]["results"]] == [1, 2]


def test_skewed_routing_and_wide_scales(run):
    arguments = "tiny-oss -t 4 --no-peers --routing uniform --routing zipf --scales narrow --scales wide"
    result, document = run(arguments.split())
    assert result.exit_code == 0
    narrow, wide = document["layers"]
    assert (narrow["weights"], wide["weights"]) == ("random, narrow scales", "random, wide scales")
    uniform, zipf = wide["results"]
    assert zipf["experts_touched"] < uniform["experts_touched"]


@pytest.mark.parametrize("fault", ["zeros", "nothing"])
def test_a_wrong_output_fails_the_run(run, monkeypatch, fault):
    monkeypatch.setattr(
        measure, "moe_from_logits", lambda *_, out, **__: out.zero_() if fault == "zeros" else out
    )
    result, document = run(["tiny-oss", "-t", "2", "--no-peers"])
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert document["layers"][0]["results"][0]["error"] == (1 if fault == "zeros" else None)


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_left_unwritten_in_any_call_fails_the_run(run, monkeypatch, device):
    real, outs = measure.moe_from_logits, []

    def skips_a_row(x, experts, logits, *arguments, out, **options):
        outs.append(out)
        result = real(x, experts, logits, *arguments, **options)
        out[2:], out[0] = result[2:], result[0]
        if len(outs) != 5:
            out[1] = result[1]
        return out

    monkeypatch.setattr(measure, "moe_from_logits", skips_a_row)
    result, _ = run(["tiny-oss", "-t", "16", "--no-peers"], device)
    assert (result.exit_code, "FAILED" in result.stdout) == (1, True)


def test_a_peer_out_of_memory_loses_only_its_own_figure(run, monkeypatch):
    real = stock.TransformersPeer.__call__

    def greedy(peer, variant, *arguments):
        if variant == "grouped_mm":
            raise torch.OutOfMemoryError
        return real(peer, variant, *arguments)

    monkeypatch.setattr(stock.TransformersPeer, "__call__", greedy)
    result, document = run(["tiny-dense", "-t", "2"])
    assert "At 2 tokens, grouped_mm in bfloat16 of transformers ran out of memory." in result.stdout
    assert document["layers"][0]["results"][0]["peers"][0]["variant"].startswith("eager")


def test_the_peer_is_reported_in_its_fastest_dtype(run, monkeypatch):
    real, clock, slow_batches = stock.TransformersPeer.__call__, [0.0], set()

    def tick():
        clock[0] += 1e-3
        return clock[0]

    def slow_in_bf16(peer, variant, number, x, *choices):
        if peer.dtype == torch.bfloat16:
            clock[0] += 0.024
            slow_batches.add(len(x))
        return real(peer, variant, number, x, *choices)

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=tick))
    monkeypatch.setattr(stock.TransformersPeer, "__call__", slow_in_bf16)
    result, document = run(["tiny-oss", "-t", "2,8,1"])
    for row in document["layers"][0]["results"]:
        (peer,) = row["peers"]
        assert peer["variant"].endswith("in float32")
        assert peer["microseconds"] == pytest.approx(1000)
        assert peer["error"] < 1e-5
    assert slow_batches == {1, 2}
    assert "At 2 tokens, eager in bfloat16 took 25 times as long" in result.stdout


def test_a_peer_too_large_for_the_host_is_not_built(run, monkeypatch):
    monkeypatch.setattr(stock, "free_bytes", lambda _: 3e6)
    result, document = run(["tiny-dense", "-t", "2"])
    assert "transformers was not timed in float32: its weights do not fit" in result.stdout
    assert document["layers"][0]["results"][0]["peers"][0]["variant"].endswith("in bfloat16")


def test_each_call_has_fresh_routing_and_the_next_copy(run, monkeypatch):
    seen, real = [], measure.moe_from_logits

    def spy(x, experts, logits, *arguments, **options):
        seen.append((experts.gate_up.values.data_ptr(), tuple(logits.flatten().tolist())))
        return real(x, experts, logits, *arguments, **options)

    monkeypatch.setattr(measure, "moe_from_logits", spy)
    run(["tiny-oss", "-t", "1", "--no-peers"])
    addresses, logits = zip(*seen, strict=True)
    assert len(set(logits)) == len(logits) == 16
    assert all(addresses[call] != addresses[call - 1] for call in range(1, 16))


def test_a_checkpoints_layer(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, vocab_size=32, num_hidden_layers=2, num_local_experts=4)
    folder = tmp_path / "[red]$model_{$"
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(folder)
    result, document = run([str(folder), "-t", "5", "--layer", "1", "--plot", str(tmp_path / "times.svg")])
    assert result.exit_code == 0, result.exception
    assert str(folder) in result.stdout
    (layer,) = document["layers"]
    assert (layer["experts"], layer["top_k"], layer["weights"]) == (4, 2, "layer 1 of the checkpoint")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tiny-oss -t 0", "--tokens holds '0'"),
        ("tiny-oss -t 1,x", "--tokens holds 'x'"),
        ("tiny", "expected a folder, a Hub id, or one of tiny-oss"),
        ("tiny-oss --kernel fastest", 'kernel is "fastest"'),
        ("tiny-oss --peer Marlin", "--peer was given with --no-peers"),
        ("tiny-oss --layer 1", "--layer was given with the shape"),
        ("tiny-oss --revision v2", "--revision was given with the shape"),
        (". --revision v2", "revision is 'v2'"),
        ("tiny-dense --scales wide", "--scales wide needs mxfp4"),
        (". --format fp8", "--format is for random weights"),
        ("tiny-oss --plot times.doc", "--plot is 'times.doc'"),
        ("tiny-oss --plot no/such/folder.png", "a folder that exists"),
    ],
)
def test_bad_options_are_refused(run, arguments, message):
    result, document = run([*arguments.split(), "--no-peers"])
    assert message in str(result.exception)
    assert document is None


def test_help_lists_every_shape():
    text = CliRunner().invoke(app, ["bench", "--help"], env={"COLUMNS": "400"}).stdout
    assert all(name in text for name in shapes.SHAPES)


def test_floors_of_gpt_oss_120b():
    expert_bytes, flops = 3 * 2880 * 2880 * 17 / 32, 2 * 4 * 3 * 2880 * 2880
    assert H100.floor_seconds(4 * expert_bytes, flops, "native") == pytest.approx(16.5e-6, rel=0.01)
    assert H100.floor_seconds(128 * expert_bytes, 8192 * flops, "native") == pytest.approx(1948e-6, rel=0.001)
    assert H100.floor_seconds(128 * expert_bytes, 8192 * flops, "fp8") == pytest.approx(1097e-6, rel=0.001)
    assert measure.copies_needed(4 * expert_bytes, H100.cache_bytes) == 3
    assert _layer("tiny-oss").flops(10) == 2 * 10 * 2 * 3 * 128 * 160


def test_zipf_routing_follows_its_law():
    layer = dataclasses.replace(_layer("tiny-dense"), top_k=1)
    harmonic = 1 / torch.arange(1, 9)
    for routing, expected in (("zipf", harmonic / harmonic.sum()), ("uniform", torch.full((8,), 1 / 8))):
        (call,) = workload.random_calls(layer, 20_000, 1, torch.bfloat16, routing)
        frequencies = call.choices[0].flatten().bincount().sort(descending=True).values / 20_000
        torch.testing.assert_close(frequencies, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(("seconds", "steps"), [(3, range(1, 4)), (60, range(1))])
def test_a_slow_cpu_call_is_timed_fewer_times(monkeypatch, seconds, steps):
    clock = iter(range(0, 1000, seconds))
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    result = timing.time_steps(torch.tensor, 16, torch.device("cpu"))
    assert (result.seconds, result.steps, result.first_output) == ([seconds] * len(steps), steps, steps[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "microseconds", "replays", "idle"),
    [
        ("burst", 1000, 16, 240),
        ("separated", 875, 32, 270),
        ("flushed", 875, 32, 270),
        ("sustained", 1000, 140, 0),
    ],
)
def test_a_method_subtracts_its_spacer_or_never_idles(monkeypatch, method, microseconds, replays, idle):
    """By a made-up clock, eight steps take 8 ms, and eight spacers alone 1 ms."""
    device, count, graphs, sleeps = torch.device("cuda", 0), torch.zeros(1, device="cuda"), [], []

    def replay_seconds(graph):
        graph.replay()
        graphs.append(graph)
        return 1e-3 if count.item() == 0 else 8e-3

    monkeypatch.setattr(timing, "_replay_seconds", replay_seconds)
    monkeypatch.setattr(time, "sleep", sleeps.append)
    result = timing.time_steps(lambda number: count.add_(1) * 0 + number, 8, device, method=method)
    assert result.seconds == pytest.approx([microseconds / 1e6] * 15)
    assert (len(graphs), sum(sleeps)) == (replays, pytest.approx(idle / 1e3))
    assert result.all_finite
    assert result.first_output.item() == 0


@pytest.mark.gpu
def test_peers_are_timed_by_turnouts_method(run, monkeypatch):
    methods, time_graph = [], timing._time_graph
    monkeypatch.setattr(timing, "_time_graph", lambda *given: methods.append(given[-1]) or time_graph(*given))
    monkeypatch.setattr(timing, "_HEATING_SECONDS", 0.01)
    result, document = run(
        ["tiny-dense", "-t", "64", "--peer", "transformers", "--method", "sustained"], "cuda"
    )
    assert result.exit_code == 0, result.exception
    (layer,) = document["layers"]
    assert layer["method"] == "sustained"
    assert "sustained timing" in result.stdout
    assert layer["results"][0]["peers"]
    assert set(methods) == {"sustained"}


def test_a_method_needs_a_gpu(run):
    result, document = run(["tiny-dense", "--method", "flushed"])
    assert "--method was given for the CPU" in str(result.exception)
    assert document is None


@pytest.mark.gpu
def test_measured_ceilings_are_those_of_a_gpu(monkeypatch):
    monkeypatch.setattr(machine, "_STATED", {})
    facts = machine.describe(torch.device("cuda", 0))
    assert 1e11 < facts.bytes_per_second < 2e13
    assert 1e13 < facts.flops_per_second <= facts.fp8_flops_per_second < 2e16
