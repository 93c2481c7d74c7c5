"""Turnout's cache writes, indexer and attention, beside each kind of layer of transformers' DeepSeek-V4.

The model runs as it is. Turnout gets its queries and new rows, and finds each token's keys by itself.
"""

import collections

import pytest
import torch

import turnout
from engines.calls import DEVICES, assert_rows_close
from ops.attention_cases import Pages, e8m0_cache, poisoned

modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# A prefill, a chunk, then decodes across the end of a group of 128.
STEPS = (150, 103, 1, 1, 1, 1, 1)
REQUESTS, WINDOW, TOP_K = 2, 128, 16


@pytest.fixture(scope="module")
def steps():
    """For each kind of layer, what it saw and gave in each step."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "q_lora_rank": 32, "o_lora_rank": 16, "moe_intermediate_size": 32}
    config = modeling.DeepseekV4Config(
        **sizes,
        vocab_size=500,
        num_hidden_layers=3,
        layer_types=list(RATIOS),
        num_attention_heads=8,
        n_routed_experts=8,
        index_n_heads=32,
        index_topk=TOP_K,
        initializer_range=0.1,
        attn_implementation="eager",
    )
    model, records, seen = modeling.DeepseekV4Model(config).eval(), collections.defaultdict(list), {}
    stock = modeling.eager_attention_forward

    def attend(module, q, keys, *arguments, **options):
        out, weights = stock(module, q, keys, *arguments, **options)
        recent = keys[:, 0, : keys.shape[2] - seen.get("compressed", keys[:, 0, :0]).shape[1]]
        step = {"q": q.transpose(1, 2), "rows": recent[:, -q.shape[2] :], "sinks": module.sinks, "out": out}
        records[module.layer_type].append(step | seen)
        seen.clear()
        return out, weights

    def score(scorer, inputs):
        """Both sides get the same 16-bit inputs, so that they must choose the same keys."""
        q, keys, x = inputs
        seen.update(index_q=q.bfloat16(), index_keys=keys.bfloat16(), weights=scorer.weights_proj(x))
        return seen["index_q"], seen["index_keys"], x

    for module in model.modules():
        if isinstance(module, modeling.DeepseekV4Attention):
            module.sinks.data.uniform_(0, 5)
        elif isinstance(module, modeling.DeepseekV4Compressor):
            module.register_forward_hook(lambda _, __, out: seen.update(compressed=out[0][:, 0].clone()))
        elif isinstance(module, modeling.DeepseekV4IndexerScorer):
            module.register_forward_pre_hook(score)
    cache = None
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(modeling, "eager_attention_forward", attend)
        for count in STEPS:
            ids = torch.randint(500, (REQUESTS, count))
            cache = model(ids, past_key_values=cache, use_cache=True).past_key_values
    return records


class Paged:
    """A cache of shuffled pages that starts full of NaN."""

    def __init__(self, page_size, device, make):
        pages = Pages([(1, sum(STEPS))] * REQUESTS, page_size, device)
        self.table, self.cache = pages.batch["block_table"], make(pages.count, page_size)

    def slots(self, positions):
        """Of the same positions in each request, whose tokens lie one after the other."""
        size = self.cache.shape[1]
        return (self.table[:, positions // size] * size + positions % size).flatten(0, 1).int()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("format", "limit"), [("bf16", 1e-2), ("e8m0", 5e-2)])
@pytest.mark.parametrize("kind", RATIOS)
def test_prefill_and_decode(steps, kind, format, limit, device):
    def rows_cache(pages, size):
        if format == "e8m0":
            return e8m0_cache(pages, size, device)[0]
        return poisoned((pages, size, 512), torch.bfloat16, device)

    def write(paged, rows, positions):
        rows = rows.flatten(0, 1).bfloat16()
        turnout.write_mla_cache(rows, rows[:, :0], paged.cache, paged.slots(positions))

    ratio, done = RATIOS[kind], 0
    window, compressed = Paged(64, device, rows_cache), Paged(256 // (ratio or 1), device, rows_cache)
    index_keys = poisoned((*compressed.cache.shape[:2], 128), torch.bfloat16, device)
    for count, record in zip(STEPS, steps[kind], strict=True):
        step = {name: value.detach().to(device) for name, value in record.items()}
        positions = torch.arange(done, done + count, device=device)
        write(window, step["rows"], positions)
        recent = (positions - WINDOW + 1).clamp(min=0)[:, None] + torch.arange(WINDOW, device=device)
        lists = {"indices": window.slots(recent), "lengths": (positions + 1).int().repeat(REQUESTS)}
        if ratio:
            groups = torch.arange((done + count) // ratio, device=device)
            new = groups[done // ratio :]
            write(compressed, step["compressed"][:, new], new)
            lists["extra_cache"] = compressed.cache
        if ratio == 128:
            lists["extra_indices"] = compressed.slots(groups.expand(count, -1))
            lists["extra_lengths"] = lists["lengths"] // ratio
        if ratio == 4:
            turnout.write_index_cache(
                step["index_keys"][:, new].flatten(0, 1), index_keys, compressed.slots(new)
            )
            starts = torch.arange(REQUESTS + 1, dtype=torch.int32, device=device) * count
            lists["extra_indices"] = turnout.index_top_k(
                step["index_q"].flatten(0, 1),
                step["weights"].flatten(0, 1),
                index_keys,
                compressed.table,
                starts,
                starts.new_full((REQUESTS,), done + count),
                top_k=TOP_K,
                tokens_per_key=ratio,
            )
        q = step["q"].flatten(0, 1).bfloat16()
        out = turnout.sparse_mla(q, window.cache, **lists, scale=512**-0.5, sinks=step["sinks"])
        assert_rows_close(out, step["out"].flatten(0, 1).double(), limit)
        done += count
