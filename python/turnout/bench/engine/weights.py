"""A random checkpoint, tensor by tensor, under the published names.

Back ends pad, fuse and shuffle their parameters in their own ways, so filling those would give each a
different model. These tensors go through the engine's loaders, as a real checkpoint's do.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from turnout.bench.engine.models import Config
from turnout.bench.shapes import SCALE_BYTES

_WEIGHT_RMS = 0.02
# Far above what the layers add, so that tokens stay apart and spread over the experts.
_EMBEDDING_RMS = 8.0
# The top sigmoid scores lie about 0.005 apart, so a larger bias would choose the experts by itself.
_SELECTION_BIAS_RMS = 0.001
_FP8_RMS, _FP8_MAX = 64.0, 448.0

Kind = Literal[
    "normal",
    "embedding",
    "ones",
    "selection_bias",
    "fp8",
    "fp8_scale",
    "e8m0_scale",
    "mxfp4",
    "mxfp4_scale",
    "expert_ids",
]


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind = "normal"


def entries(config: Config) -> Iterator[Entry]:
    if config["model_type"] == "deepseek_v4":
        yield from _deepseek_v4(config)
        return
    table = config["vocab_size"], config["hidden_size"]
    layer = {"gpt_oss": _gpt_oss_layer, "qwen3_moe": _qwen_layer}.get(config["model_type"], _deepseek_layer)
    yield Entry("model.embed_tokens.weight", table, "embedding")
    for index in range(config["num_hidden_layers"]):
        norms = (_norm(name, table[1]) for name in ("input_layernorm", "post_attention_layernorm"))
        for entry in (*norms, *layer(config, index)):
            yield entry._replace(name=f"model.layers.{index}.{entry.name}")
    yield _norm("model.norm", table[1])
    yield Entry("lm_head.weight", table)


def draw(config: Config, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The same values each time on one kind of device."""
    generator = torch.Generator(device).manual_seed(0)
    for entry in entries(config):
        yield entry.name, _values(entry, config, generator)


def _values(entry: Entry, config: Config, generator: torch.Generator) -> Tensor:
    def empty(dtype: torch.dtype) -> Tensor:
        return torch.empty(entry.shape, dtype=dtype, device=generator.device)

    def normal(rms: float, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return empty(dtype).normal_(std=rms, generator=generator)

    match entry.kind:
        case "normal":
            return normal(_WEIGHT_RMS)
        case "embedding":
            return normal(_EMBEDDING_RMS)
        case "ones":
            return empty(torch.bfloat16).fill_(1)
        case "selection_bias":
            return normal(_SELECTION_BIAS_RMS, torch.float32)
        case "fp8":
            return normal(_FP8_RMS).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
        case "fp8_scale":
            mean = _WEIGHT_RMS / _FP8_RMS
            return empty(torch.float32).uniform_(0.75 * mean, 1.25 * mean, generator=generator)
        case "e8m0_scale":
            return (
                empty(torch.uint8)
                .fill_(127 + round(math.log2(_WEIGHT_RMS / _FP8_RMS)))
                .view(torch.float8_e8m0fnu)
            )
        case "expert_ids":
            tokens, top_k = entry.shape
            ranks = torch.empty(
                tokens, config["n_routed_experts"], dtype=torch.float32, device=generator.device
            )
            return ranks.uniform_(generator=generator).topk(top_k).indices.int()
        case "mxfp4":
            return empty(torch.uint8).random_(0, 256, generator=generator)
        case "mxfp4_scale":
            low, high = SCALE_BYTES["narrow"]
            return empty(torch.uint8).random_(low, high + 1, generator=generator)


def _norm(name: str, size: int) -> Entry:
    return Entry(f"{name}.weight", (size,), "ones")


def _linear(config: Config, name: str, rows: int, columns: int) -> Iterator[Entry]:
    block = config.get("quantization_config", {}).get("weight_block_size")
    yield Entry(f"{name}.weight", (rows, columns), "fp8" if block else "normal")
    if block:
        grid = math.ceil(rows / block[0]), math.ceil(columns / block[1])
        yield Entry(f"{name}.weight_scale_inv", grid, "fp8_scale")


def _mlp(config: Config, name: str, intermediate: int) -> Iterator[Entry]:
    yield from _linear(config, f"{name}.gate_proj", intermediate, config["hidden_size"])
    yield from _linear(config, f"{name}.up_proj", intermediate, config["hidden_size"])
    yield from _linear(config, f"{name}.down_proj", config["hidden_size"], intermediate)


def _experts(config: Config, count: int) -> Iterator[Entry]:
    yield Entry("mlp.gate.weight", (count, config["hidden_size"]))
    for expert in range(count):
        yield from _mlp(config, f"mlp.experts.{expert}", config["moe_intermediate_size"])


def _grouped_attention(config: Config, biases: bool) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    queries, keys = (config[f"num_{each}_heads"] * config["head_dim"] for each in ("attention", "key_value"))
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    for name, shape in shapes.items():
        yield from _linear(config, f"self_attn.{name}_proj", *shape)
        if biases:
            yield Entry(f"self_attn.{name}_proj.bias", shape[:1])


def _latent_attention(config: Config) -> Iterator[Entry]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    if q_rank is None:
        yield from _linear(config, "self_attn.q_proj", heads * (nope + rope), hidden)
    else:
        yield from _linear(config, "self_attn.q_a_proj", q_rank, hidden)
        yield _norm("self_attn.q_a_layernorm", q_rank)
        yield from _linear(config, "self_attn.q_b_proj", heads * (nope + rope), q_rank)
    yield from _linear(config, "self_attn.kv_a_proj_with_mqa", kv_rank + rope, hidden)
    yield _norm("self_attn.kv_a_layernorm", kv_rank)
    yield from _linear(config, "self_attn.kv_b_proj", heads * (nope + value), kv_rank)
    yield from _linear(config, "self_attn.o_proj", hidden, heads * value)
    if "index_topk" in config:
        index_heads, size = config["index_n_heads"], config["index_head_dim"]
        yield from _linear(config, "self_attn.indexer.wq_b", index_heads * size, q_rank)
        yield from _linear(config, "self_attn.indexer.wk", size, hidden)
        yield _norm("self_attn.indexer.k_norm", size)
        yield Entry("self_attn.indexer.k_norm.bias", (size,))
        yield Entry("self_attn.indexer.weights_proj.weight", (index_heads, hidden))


def _gpt_oss_layer(config: Config, index: int) -> Iterator[Entry]:
    hidden, channels, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    yield from _grouped_attention(config, biases=True)
    yield Entry("self_attn.sinks", (config["num_attention_heads"],))
    yield Entry("mlp.router.weight", (count, hidden))
    yield Entry("mlp.router.bias", (count,))
    for name, rows, columns in (("gate_up_proj", 2 * channels, hidden), ("down_proj", hidden, channels)):
        yield Entry(f"mlp.experts.{name}_blocks", (count, rows, columns // 32, 16), "mxfp4")
        yield Entry(f"mlp.experts.{name}_scales", (count, rows, columns // 32), "mxfp4_scale")
        yield Entry(f"mlp.experts.{name}_bias", (count, rows))


def _qwen_layer(config: Config, index: int) -> Iterator[Entry]:
    yield from _grouped_attention(config, biases=False)
    yield _norm("self_attn.q_norm", config["head_dim"])
    yield _norm("self_attn.k_norm", config["head_dim"])
    yield from _experts(config, config["num_experts"])


def _deepseek_layer(config: Config, index: int) -> Iterator[Entry]:
    yield from _latent_attention(config)
    if index < config["first_k_dense_replace"]:
        yield from _mlp(config, "mlp", config["intermediate_size"])
        return
    yield from _experts(config, config["n_routed_experts"])
    if config.get("topk_method") == "noaux_tc":
        yield Entry("mlp.gate.e_score_correction_bias", (config["n_routed_experts"],), "selection_bias")
    shared = config["n_shared_experts"] * config["moe_intermediate_size"]
    yield from _mlp(config, "mlp.shared_experts", shared)


def _v4_linear(name: str, rows: int, columns: int) -> Iterator[Entry]:
    yield Entry(f"{name}.weight", (rows, columns), "fp8")
    yield Entry(f"{name}.scale", (math.ceil(rows / 128), math.ceil(columns / 128)), "e8m0_scale")


def _v4_compressor(name: str, hidden: int, size: int, ratio: int) -> Iterator[Entry]:
    """At a ratio of 4, a token has values for its own group and for the next."""
    width = size * (2 if ratio == 4 else 1)
    yield Entry(f"{name}.wkv.weight", (width, hidden))
    yield Entry(f"{name}.wgate.weight", (width, hidden))
    yield Entry(f"{name}.ape", (ratio, width))
    yield _norm(f"{name}.norm", size)


def _v4_attention(config: Config, ratio: int) -> Iterator[Entry]:
    hidden, heads, size = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    q_rank, o_rank = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    yield from _v4_linear("attn.wq_a", q_rank, hidden)
    yield _norm("attn.q_norm", q_rank)
    yield from _v4_linear("attn.wq_b", heads * size, q_rank)
    yield from _v4_linear("attn.wkv", size, hidden)
    yield _norm("attn.kv_norm", size)
    yield from _v4_linear("attn.wo_a", o_rank, heads * size // config["o_groups"])
    yield from _v4_linear("attn.wo_b", hidden, o_rank)
    yield Entry("attn.attn_sink", (heads,))
    if ratio > 0:
        yield from _v4_compressor("attn.compressor", hidden, size, ratio)
    if ratio == 4:
        index_heads, index_size = config["index_n_heads"], config["index_head_dim"]
        yield from _v4_linear("attn.indexer.wq_b", index_heads * index_size, q_rank)
        yield Entry("attn.indexer.weights_proj.weight", (index_heads, hidden))
        yield from _v4_compressor("attn.indexer.compressor", hidden, index_size, ratio)


def _v4_experts(config: Config, by_hash: bool) -> Iterator[Entry]:
    hidden, channels, count = (
        config["hidden_size"],
        config["moe_intermediate_size"],
        config["n_routed_experts"],
    )
    yield Entry("ffn.gate.weight", (count, hidden))
    if by_hash:
        yield Entry("ffn.gate.tid2eid", (config["vocab_size"], config["num_experts_per_tok"]), "expert_ids")
    else:
        yield Entry("ffn.gate.bias", (count,), "selection_bias")
    for name, rows, columns in (("w1", channels, hidden), ("w3", channels, hidden), ("w2", hidden, channels)):
        yield from _v4_linear(f"ffn.shared_experts.{name}", rows, columns)
        for expert in range(count):
            yield Entry(f"ffn.experts.{expert}.{name}.weight", (rows, columns // 2), "mxfp4")
            yield Entry(f"ffn.experts.{expert}.{name}.scale", (rows, columns // 32), "mxfp4_scale")


def _hyper_connection(config: Config, name: str, rows: int, scales: int) -> Iterator[Entry]:
    yield Entry(f"hc_{name}_fn", (rows, config["hc_mult"] * config["hidden_size"]))
    yield Entry(f"hc_{name}_base", (rows,))
    yield Entry(f"hc_{name}_scale", (scales,))


def _deepseek_v4(config: Config) -> Iterator[Entry]:
    table, streams = (config["vocab_size"], config["hidden_size"]), config["hc_mult"]
    yield Entry("embed.weight", table, "embedding")
    for index in range(config["num_hidden_layers"]):
        layer = [
            *_v4_attention(config, config["compress_ratios"][index]),
            *_v4_experts(config, index < config["num_hash_layers"]),
        ]
        for part in ("attn", "ffn"):
            layer += [
                _norm(f"{part}_norm", table[1]),
                *_hyper_connection(config, part, (2 + streams) * streams, 3),
            ]
        yield from (entry._replace(name=f"layers.{index}.{entry.name}") for entry in layer)
    yield from _hyper_connection(config, "head", streams, 1)
    yield _norm("norm", table[1])
    yield Entry("head.weight", table)
