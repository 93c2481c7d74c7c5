"""vLLM's own DeepSeek-V4 layers for CUDA, on Turnout. The hyper-connections need TileLang, and never run."""

import collections
import contextlib
import json

import pytest
import torch

import attention_oracle
import oracle
import turnout
from engines.batches import steps_to
from engines.calls import as_served, assert_rows_close
from engines.ranks import in_forward, one_process
from ops.attention_cases import Pages, e8m0_cache
from ops.cases import Draw
from turnout.bench.engine import models, weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("vllm")]
DEVICE = "cuda"

SMALL = {"vocab_size": 64, "hidden_size": 512, "moe_intermediate_size": 256, "n_routed_experts": 16}
SMALL |= {"q_lora_rank": 128, "o_lora_rank": 128, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
# The tokens that each request has after each step: prefills; a decode beside chunks; decodes.
STEPS = ((3, 2300, 0), (4, 2430, 255), (5, 2431, 256), (6, 2432, 257))
WINDOW = 128


@pytest.fixture(autouse=True)
def _without_flashinfers_gemm(monkeypatch):
    """It takes nvcc minutes. DeepGEMM, which vLLM uses from 32 tokens on, takes seconds for each shape."""
    monkeypatch.setenv("VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER", "0")


@contextlib.contextmanager
def loaded(folder, backend=None, **changes):
    """Yields the model, which vLLM's loader has filled with the tensors of `turnout bench-vllm`."""
    from vllm import EngineArgs, ModelRegistry
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.workspace import init_workspace_manager

    from turnout.bench.engine.extension import LOAD_FORMAT

    config = models.config_of("deepseek-v4-flash-part", 3, 4096) | SMALL | changes
    (folder / "config.json").write_text(json.dumps(config))
    (name,) = config["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    options = {"max_model_len": 4096, "max_num_batched_tokens": 4096, "max_num_seqs": 4, "block_size": 256}
    options["attention_backend"] = backend
    engine = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, enforce_eager=True, load_format=LOAD_FORMAT, **options
    ).create_engine_config()
    engine.kernel_config.enable_jit_warmup = False
    with one_process(engine), torch.no_grad():
        init_workspace_manager(torch.device(DEVICE))
        yield get_model(vllm_config=engine), engine, config


@pytest.fixture
def calls(monkeypatch):
    """Counts the tokens that Turnout's operations get."""
    counts = collections.Counter()

    def counted(name, operation):
        def call(x, *arguments, **options):
            counts[name] += len(x)
            return operation(x, *arguments, **options)

        return call

    for name in ("sparse_mla", "moe", "moe_from_logits"):
        monkeypatch.setattr(turnout, name, counted(name, getattr(turnout, name)))
    return counts


class Cache:
    """One of a layer's caches, with shuffled pages and a gap after each, and the builder of its batches."""

    def __init__(self, name, layer, engine):
        backend = layer.get_attn_backend()
        spec = backend.customize_spec(layer.get_kv_cache_config(engine).spec)
        self.block, rows = spec.block_size, spec.block_size // spec.tokens_per_state
        pages = Pages([(1, 4096)] * 3, self.block, DEVICE)
        self.table = pages.batch["block_table"][:, :-1].contiguous()
        memory = torch.zeros(pages.count, 2 * spec.page_size_bytes, dtype=torch.uint8, device=DEVICE)
        content = memory[:, : rows * spec.state_content_size_bytes].view(spec.dtype)
        layer.bind_kv_cache(content.unflatten(1, (1, rows, -1)))
        builder = backend.get_builder_cls()
        options = {"block_table_width": self.table.shape[1]} if builder.requires_block_table_width else {}
        self.builder = builder(spec, [name], engine, self.table.device, **options)

    def slots(self, requests, positions, page_size):
        slots = self.table[requests, positions.clamp(min=0) // page_size] * page_size + positions % page_size
        return slots.where(positions >= 0, -1)


def each_step(layer, engine):
    """Yields each token's request and position, and each cache with its batch."""
    caches = {
        name: Cache(name, each, engine)
        for name, each in engine.compilation_config.static_forward_context.items()
        if name.startswith(layer.prefix) and each.get_kv_cache_config(engine) is not None
    }
    for step in steps_to(STEPS, DEVICE):
        requests, positions, batches = step.requests, step.positions, {}
        for name, cache in caches.items():
            common = step.metadata(cache.table, cache.slots(requests, positions, cache.block))
            batches[name] = cache.builder.build(0, common)
        yield requests, positions, caches, batches


def attended(layer, q, requests, positions, caches):
    """In float64, from what vLLM has put in its caches and what its indexer chose."""
    window, ratio = layer.swa_cache_layer, layer.compress_ratio
    recent = positions[:, None] - torch.arange(WINDOW, device=DEVICE)
    lists = {"indices": caches[window.prefix].slots(requests[:, None], recent, window.block_size)}
    if ratio > 1:
        groups = torch.arange(32, device=DEVICE)
        chosen = groups.where(groups < (positions[:, None] + 1) // ratio, -1)
        chosen = layer.topk_indices_buffer[: len(q)].long() if ratio == 4 else chosen
        lists["extra_indices"] = caches[layer.prefix].slots(requests[:, None], chosen, 256 // ratio)
        lists["extra_cache"] = layer.kv_cache
    return attention_oracle.sparse_mla(q, window.kv_cache, **lists, scale=512**-0.5, sinks=layer.attn_sink)[0]


@pytest.mark.parametrize("index", range(3), ids=["window", "indexer", "ratio-128"])
@pytest.mark.parametrize("heads", [8, 64])
def test_attention(tmp_path, calls, heads, index):
    with loaded(tmp_path, num_attention_heads=heads, o_groups=heads // 8) as (model, engine, config):
        layer, draw, seen = model.model.layers[index].attn, Draw(DEVICE), {}
        assert layer.padded_heads == heads
        layer.attn_sink.copy_(draw.uniform(0, 5, heads))
        attend = layer.forward_mqa

        def spy(q, kv, positions, output):
            attend(q, kv, positions, output)
            seen.update(q=q.clone(), out=output.clone())

        layer.forward_mqa = spy
        for requests, positions, caches, batches in each_step(layer, engine):
            x = draw.normal(len(positions), config["hidden_size"]).bfloat16()
            calls.clear()
            assert in_forward(layer, engine, positions, x, batches=batches).isfinite().all()
            assert calls["sparse_mla"] == len(x)
            expected = attended(layer, seen["q"], requests, positions, caches)
            assert_rows_close(seen["out"], expected, 1e-2)

        def last_step():
            out = torch.empty_like(seen["q"])
            in_forward(attend, engine, seen["q"], None, positions, out, batches=batches)
            return out

        assert_rows_close(as_served(last_step, DEVICE), expected, 1e-2)


def test_attention_stays_vllms_if_the_user_names_its_back_end(tmp_path):
    with loaded(tmp_path, "FLASHMLA_SPARSE_DSV4", num_attention_heads=8, o_groups=1) as (model, _, _):
        assert type(model.model.layers[0].attn).__module__.startswith("vllm.")


@pytest.mark.parametrize("index", [0, 1], ids=["by-hash", "by-score"])
def test_experts(tmp_path, calls, index):
    with loaded(tmp_path, "CUSTOM", num_attention_heads=8, o_groups=1) as (model, engine, config):
        layer, draw, prefix = model.model.layers[index].ffn, Draw(DEVICE), f"layers.{index}.ffn."
        stored = {
            name.removeprefix(prefix): each for name, each in weights.draw(config, torch.device(DEVICE))
        }

        def matrices(name):
            codes, scales = (
                torch.stack([stored[f"experts.{expert}.{name}.{part}"] for expert in range(16)])
                for part in ("weight", "scale")
            )
            weight = turnout.Weight.mxfp4(codes, scales)
            return torch.stack([oracle.matrix(weight, expert) for expert in range(16)])

        gate, up, down = map(matrices, ("w1", "w3", "w2"))
        # Their FP8 inputs would hide the routed experts' error.
        layer.shared_experts.forward = torch.zeros_like
        for tokens in (1, 32, 600):
            # So large that the limit matters.
            x = (20 * draw.normal(tokens, config["hidden_size"])).bfloat16()
            token_ids = draw.bytes(tokens, high=config["vocab_size"]).int()
            scores = torch.nn.functional.softplus(layer.gate(x)[0].double()).sqrt()
            ids = (
                (scores + stored["gate.bias"]).topk(6).indices
                if index
                else stored["gate.tid2eid"][token_ids].long()
            )
            gates = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
            hidden = torch.nn.functional.silu((x.double() @ gate.mT).clamp(max=10)) * (
                x.double() @ up.mT
            ).clamp(-10, 10)
            expected = torch.einsum("te,eth->th", 1.5 * gates / gates.sum(1, keepdim=True), hidden @ down.mT)
            actual = as_served(
                lambda x=x, token_ids=token_ids: in_forward(layer, engine, x.clone(), token_ids), DEVICE
            )
            assert_rows_close(actual, expected, 1e-2)
        assert set(calls) == {"moe_from_logits" if index else "moe"}


def test_a_cache_has_the_bytes_of_vllms_own_writers():
    from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache

    draw, tokens = Draw(DEVICE), 300
    rows = (draw.normal(tokens, 512) * 2 ** draw.uniform(-18, 11, tokens, 1)).bfloat16()
    rows[1], rows[2] = 0, 448 / 64
    slots = torch.randperm(6 * 64, device=DEVICE)[:tokens]
    slots[5] = -1
    (ours, _), (_, by_triton), (_, by_cuda) = caches = [e8m0_cache(6, 64, DEVICE, 0x5A) for _ in range(3)]
    turnout.write_mla_cache(rows, rows[:, :0], ours, slots)
    quantize_and_insert_k_cache(rows, by_triton.tensor, slots)
    # An angle of 0 leaves the rows as they are.
    cos_sin = torch.tensor([[1.0] * 32 + [0.0] * 32], device=DEVICE)
    torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        rows.new_ones(tokens, 8, 512),
        rows,
        by_cuda.tensor,
        slots,
        torch.zeros_like(slots),
        cos_sin,
        8,
        1e-6,
        64,
    )
    for theirs in (by_cuda, by_triton):
        assert (theirs.memory != caches[0][1].memory).sum() == 0
