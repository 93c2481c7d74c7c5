"""The step loop's chain of kernels: its values, its calls, and when the model's own forward runs instead."""

import collections
import contextlib
import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import turnout
from models.engines import Client, at_once, running, stepped_logits
from models.support import CONFIGS, DEVICES, block_of, load_stock
from models.test_generation import OPTIONS, TOKENS, assert_same_logits
from turnout import _native
from turnout._layers import products
from turnout._layers.decoder.stack import Decoder
from turnout._layers.products import few_tokens
from turnout.integrations.transformers.paged_model import PagedModel

OPERATIONS = ["linear", "rms_norm", "rope_attention", "attention", "rope_write_mla", "mla", "sparse_mla"]
OPERATIONS += ["route", "moe", "moe_from_logits"]
# The first is more than `linear` takes on any device.
STEPS = [66, 3, *[1] * 11]
IDS = TOKENS[:2].flatten()
GRANITE = {
    "residual_multiplier": 0.22,
    "embedding_multiplier": 0.01,
    "logits_scaling": 6,
    "rms_norm_eps": 1e-3,
}
VARIANTS = {
    **{family: (family, {}) for family in CONFIGS},
    # Fewer keys of 80 would have too many near ties.
    "glm_moe_dsa": ("glm_moe_dsa", {"index_topk": 60}),
    "granite's multipliers": ("granitemoe", GRANITE),
    "uncompressed queries": ("deepseek_v2", {"q_lora_rank": None}),
    "deepseek's heads": (
        "deepseek_v2",
        {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    ),
    "rope by halves": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True}),
    "heads' norms": ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
    "shared expert apart": ("deepseek_v3", {"n_shared_experts": 40, "moe_intermediate_size": 32}),
    "gated shared expert apart": ("qwen2_moe", {"shared_expert_intermediate_size": 160}),
    "gelu": ("qwen3_moe", {"hidden_act": "gelu"}),
}


@pytest.fixture(scope="module")
def load(saved):
    """load(variant, device) -> (the model on Turnout, the stock one in fp32). Do not change either."""

    @functools.cache
    def both(variant, device="cpu", dtype=None):
        family, config = VARIANTS[variant]
        folder, _ = saved(family, attentive=True, **OPTIONS.get(family, {}) | config)
        exact = load_stock(folder, torch.float32, attn_implementation="eager")
        return turnout.from_pretrained(folder, device=device, dtype=dtype), exact

    return both


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def both_gemms(monkeypatch):
    """On any CPU, many tokens go to PyTorch."""
    monkeypatch.setattr(products, "_has_onednn_gemm", lambda: True)
    few_tokens.cache_clear()
    yield
    few_tokens.cache_clear()


def paged(model):
    return PagedModel(model, pages=3, page_size=len(IDS), context=len(IDS))


@contextlib.contextmanager
def counting_calls():
    """Of Turnout's operations, and of decoder layers' own forward as "own"."""
    calls, call_module = collections.Counter(), nn.Module.__call__

    def counted(name, function):
        return lambda *arguments: calls.update([name]) or function(*arguments)

    def short(*arguments, **options):
        out = try_absorbed_mla(*arguments, **options)
        calls.update(["short"] * (out is not None))
        return out

    def routed(*arguments, **options):
        ran = try_router_and_moe(*arguments, **options)
        shared_expert = arguments[-2]
        calls.update(["linear", "moe_from_logits", *["linear"] * 2 * (shared_expert is not None)] * ran)
        return ran

    def call(module, *arguments, **options):
        calls.update(["own"] * type(module).__name__.endswith("DecoderLayer"))
        return call_module(module, *arguments, **options)

    counters = {name: counted(name, getattr(_native, name)) for name in OPERATIONS}
    try_absorbed_mla, counters["try_absorbed_mla"] = _native.try_absorbed_mla, short
    try_router_and_moe, counters["try_router_and_moe"] = _native.try_router_and_moe, routed
    with mock.patch.multiple(_native, **counters), mock.patch.object(nn.Module, "__call__", call):
        yield calls


def assert_fused(model, exact):
    runner, texts = paged(model), TOKENS.view(-1, len(IDS))
    with counting_calls() as calls:
        logits = torch.stack([stepped_logits(runner, ids, STEPS) for ids in texts])
    assert calls["own"] == 0
    layers = len(texts) * len(STEPS) * len(model.model.layers)
    assert calls["rope_attention"] + calls["rope_write_mla"] + calls["short"] == layers
    expected = exact(texts).logits
    for rows in (slice(STEPS[0]), slice(STEPS[0], None)):
        assert_same_logits(logits[:, rows], expected[:, rows])


def skip_without_linear(device):
    if not few_tokens(torch.empty(0, device=device).device):
        pytest.skip("this card keeps PyTorch's GEMM")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_through_prefill_and_decode(load, variant, device):
    assert_fused(*load(variant, device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["granite's multipliers", "deepseek_v3"])
def test_fp16(load, variant, device):
    assert_fused(*load(variant, device, torch.float16))


@pytest.mark.parametrize("device", DEVICES)
def test_projections_that_lie_apart(load, device):
    model, exact = load("qwen3_moe", device)
    model = copy.deepcopy(model)
    for each in model.parameters():
        each.data = each.clone()
    assert_fused(model, exact)


def answers(engine):
    with at_once(engine):
        clients = [
            Client(engine, IDS[start : start + 3].tolist(), 60 - start, logprobs=2) for start in (0, 9)
        ]
    return [[(output.token, output.logprobs) for output in client.wait().outputs] for client in clients]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cpu_replays_a_recorded_step_to_the_same_bits(load, variant):
    def run():
        with (
            running(load(variant)[0], cache_tokens=128) as engine,
            mock.patch.object(Decoder, "run", autospec=True, side_effect=Decoder.run) as passes,
        ):
            return answers(engine), passes.call_count

    replayed, passes = run()
    with mock.patch("turnout._serve.runner._RECORDINGS", 0):
        assert run() == (replayed, 60)
    # The prompts; two requests at two widths; and one.
    assert passes == 4


def test_a_recording_follows_hooks_and_storages_that_move(load):
    model = copy.deepcopy(load("gpt_oss")[0])
    with running(model, cache_tokens=256) as engine:
        before = answers(engine)
        with hook(model):
            assert answers(engine) != before
        block_of(model).layer.experts.down.values.share_memory_().zero_()
        moved = answers(engine)
    with running(model, cache_tokens=256) as engine:
        assert [each[0] for each in answers(engine)[0]] == [each[0] for each in moved[0]]
    assert moved != before


class Kernels(TorchDispatchMode):
    """Notes PyTorch's operations, but for views and allocations, among Turnout's calls."""

    def __init__(self, calls):
        super().__init__()
        self._calls, self.places = calls, set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and "empty" not in function.__name__:
            self.places.add(self._calls.total())
        return function(*arguments, **options or {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        # Two layers, of which the first is dense in Qwen3 and DeepSeek, and the head.
        ("gpt_oss", {"linear": 7, "rope_attention": 2, "moe_from_logits": 2}),
        ("granite's multipliers", {"linear": 7, "rope_attention": 2, "moe_from_logits": 2}),
        ("qwen3_moe", {"linear": 8, "rope_attention": 2, "moe_from_logits": 1}),
        ("uncompressed queries", {"linear": 12, "rope_write_mla": 2, "mla": 2, "route": 1, "moe": 1}),
        ("shared expert apart", {"linear": 16, "rope_write_mla": 2, "mla": 2, "moe_from_logits": 1}),
    ],
)
def test_a_decode_step_is_one_chain_of_turnouts_calls(load, variant, expected, device):
    skip_without_linear(device)
    runner = paged(pickle.loads(pickle.dumps(load(variant)[0])).to(device))
    with counting_calls() as calls, Kernels(calls) as kernels:
        stepped_logits(runner, IDS[:1], [1])
    assert calls == expected
    assert kernels.places == {0, calls.total()}


def hook(model):
    return model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, __, out: -out)


def global_hook(model):
    target = model.model.layers[1].self_attn.o_proj
    return nn.modules.module.register_module_forward_hook(
        lambda each, _, out: -out if each is target else None
    )


def pre_hook(model):
    return model.model.norm.register_forward_pre_hook(lambda _, arguments: arguments[0].flip(-1))


def forward(model):
    model.model.layers[0].post_attention_layernorm.forward = torch.tanh


def adapter(model):
    attention = model.model.layers[0].self_attn
    attention.v_proj = nn.Sequential(attention.v_proj, nn.Tanh()).eval()


def router(model):
    block = block_of(model)
    return (block.gate if hasattr(block, "gate") else block.router).register_forward_pre_hook(
        lambda _, arguments: -arguments[0]
    )


def parameter(model):
    layer = model.model.layers[0].self_attn.k_proj
    layer.weight = nn.Parameter(-layer.weight)


def data(model):
    model.lm_head.weight.data = model.lm_head.weight.flip(0)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", [hook, global_hook, pre_hook, forward, adapter, router, parameter, data])
def test_a_change_to_the_model_applies(load, change, when, caplog):
    model, exact = map(copy.deepcopy, load("mixtral"))
    unchanged, runner = exact(IDS[None]).logits[0], paged(model) if when == "after" else None
    with change(exact) or contextlib.nullcontext():
        expected = exact(IDS[None]).logits[0]
    assert (expected - unchanged).norm() > 0.2 * expected.norm()
    with change(model) or contextlib.nullcontext():
        runner = runner or paged(model)
        with counting_calls() as calls:
            assert_same_logits(stepped_logits(runner, IDS, STEPS), expected)
    is_fused = when == "before" and change in (parameter, data)
    assert calls["own"] == (0 if is_fused else 2 * len(STEPS))
    assert ("own forward pass" in caplog.text) == (when == "before" and not is_fused)


def test_weights_that_are_overwritten_and_a_hook_that_has_gone(load):
    model, exact = map(copy.deepcopy, load("deepseek_v3"))
    runner = paged(model)
    hook(model).remove()
    for each in (model, exact):
        each.model.layers[1].self_attn.kv_b_proj.weight.neg_()
    with counting_calls() as calls:
        logits = stepped_logits(runner, IDS, STEPS)
    assert_same_logits(logits, exact(IDS[None]).logits[0])
    assert calls["own"] == 0


@pytest.mark.parametrize(
    ("variant", "name", "changed", "words"),
    [
        ("mixtral", "rotate_half", lambda x: x.flip(-1), "its layer 0 gives other values"),
        ("qwen3_moe", "Qwen3MoeMLP.forward", lambda _, x: x, "its layer 0 gives other values"),
    ],
)
def test_code_that_computes_something_else_is_found_by_values(
    load, monkeypatch, caplog, variant, name, changed, words
):
    model = load(variant)[0]
    monkeypatch.setattr(f"{type(model).__module__}.{name}", changed)
    with counting_calls() as calls:
        logits = stepped_logits(paged(model), IDS, STEPS)
    assert words in caplog.text
    assert calls["own"] == 2 * (1 + len(STEPS))
    assert_same_logits(logits, model(IDS[None]).logits[0].float())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "linears", "norms"), [("granitemoe", 11, 5), ("gpt_oss", 7, 5), ("deepseek_v3", 14, 9)]
)
def test_the_models_own_forward_takes_few_tokens_to_turnout(load, variant, linears, norms, device):
    """This DeepSeek's router is in fp32, and stays with PyTorch."""
    skip_without_linear(device)
    model, exact = load(variant, device)
    for ids, expected in ((IDS[:12, None], linears), (IDS[None], 0)):
        with counting_calls() as calls:
            logits = model(ids.to(device)).logits
        assert (calls["linear"], calls["rms_norm"]) == (expected, norms)
        assert_same_logits(logits, exact(ids).logits)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_linear_layers_and_norms_keep_what_only_pytorch_does(load):
    model = copy.deepcopy(load("mixtral")[0])
    head, stock = (nn.Sequential(each.model.norm, each.lm_head) for each in (model, load("mixtral")[1]))
    x = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = stock(x.float())
    assert_same_logits(torch.vmap(head)(x), expected)
    assert_same_logits(torch.jit.trace(head, x.flip(0), check_trace=False)(x), expected)
    with torch.autocast("cpu", torch.float16):
        assert model.lm_head(x).dtype == torch.float16
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(head(x).sum(), model.lm_head.weight)
    assert_same_logits(gradient, stock[0](x.float()).sum(0).expand(64, -1))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.lm_head(x[:, :64])
