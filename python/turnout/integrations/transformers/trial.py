"""Tries a release that was not tested: a small model of the family, against transformers' own in fp32."""

import contextlib
import io
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from turnout import _reference
from turnout._layers.paged_batch import Batch
from turnout.integrations.transformers import paged_model, release
from turnout.integrations.transformers.caches import CACHE

# Every family takes those that its config has. All experts and keys are chosen, so no near tie can decide.
_SIZES = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"), 128),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "num_experts_per_tok"), 4),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "index_n_heads"), 2),
    **dict.fromkeys(
        ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 32
    ),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "shared_expert_intermediate_size": 128,
    "index_head_dim": 64,
    "sliding_window": 6,
}
_TOKENS, _PREFILL, _PADDING = 12, 9, 4
# A prefill, and then decode.
_STEPS = list(itertools.pairwise((0, *range(_PREFILL, _TOKENS + 1))))
# The worst token's error. Rounding to bf16 gives about 0.02, and a lost mask or window 0.9 or more.
_TOLERANCE = 0.08

Load = Callable[[str], Any]
_passed: set[tuple[object, ...]] = set()


def generation(model_type: str, load: Load, on_turnout: bool) -> None:
    """`load` puts a folder's model on Turnout, on the CPU."""
    _try_once(f"a small {model_type} model", model_type, load, _generation_error, on_turnout)


def batching(model_type: str, load: Load) -> None:
    _try_once(f"continuous batching of a small {model_type} model", model_type, load, _batching_error)


def experts(load: Load) -> None:
    """Of the loader that leaves all but the experts to transformers, with any family."""
    _try_once("a small model's experts alone", "qwen3_moe", load, _generation_error)


def _try_once(
    name: str, model_type: str, load: Load, error_of: Callable[..., float], *variant: object
) -> None:
    if release.is_tested() or (key := (name, *variant)) in _passed:
        return
    # The trial's own model comes back here.
    _passed.add(key)
    try:
        with release.refusing_what_moved(name), _apart(), tempfile.TemporaryDirectory() as folder:
            stock = _small_model(model_type)
            stock.save_pretrained(folder)
            ids = torch.randint(1, _SIZES["vocab_size"], (2, _TOKENS))
            if not (error := error_of(load(folder), stock.float(), ids)) <= _TOLERANCE:
                raise ValueError(
                    f"its logits are {error:.2g} from the reference; expected at most {_TOLERANCE}"
                )
    except BaseException:
        _passed.remove(key)
        raise
    print(
        f"Turnout was not tested on transformers {release.installed()}, but passed a trial of {name}.",
        file=sys.stderr,
    )


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """From the caller's random numbers, default device and terminal."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _small_model(model_type: str) -> Any:
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    config = transformers.AutoConfig.for_model(
        model_type, **{key: size for key, size in _SIZES.items() if key in defaults}
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
    )
    # transformers' own initial weights attend to every key alike.
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model.eval()


def _generation_error(model: Any, stock: Any, ids: Tensor) -> float:
    """Over transformers' cache, with the second row padded; and the first row over Turnout's pages."""
    mask = torch.arange(_TOKENS) >= torch.tensor([[0], [_PADDING]])
    expected = stock(ids, attention_mask=mask).logits
    cache = {CACHE: transformers.DynamicCache(config=model.config)}
    steps = [model(ids[:, start:end], attention_mask=mask[:, :end], **cache).logits for start, end in _STEPS]
    error = _reference.row_error(torch.cat(steps, 1)[mask], expected[mask])
    if paged_model.can_page(model):
        error = max(error, _reference.row_error(_paged_logits(model, ids[0]), expected[0]))
    return error


def _paged_logits(model: Any, ids: Tensor) -> Tensor:
    """Each group of layers has one page."""
    pages = torch.arange(len(paged_model.layer_groups(model.config)), dtype=torch.int32)
    paged, steps = paged_model.PagedModel(model, len(pages), _TOKENS, _TOKENS), []
    for start, end in _STEPS:
        positions = torch.arange(start, end)
        starts, lengths = torch.tensor([0, end - start]).int(), torch.tensor([end]).int()
        batches = [Batch(page.view(1, 1), starts, lengths) for page in pages]
        steps.append(
            paged.logits(ids[start:end], positions, batches, [page * _TOKENS + positions for page in pages])
        )
    return torch.cat(steps)


def _batching_error(model: Any, stock: Any, ids: Tensor) -> float:
    """How far each greedy token's logit falls short of the best, relative to the best."""
    prompts = [ids[0].tolist(), ids[1, _PADDING:].tolist()]
    # The manager seeds every GPU too, which would give each process the same samples afterwards.
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        results = model.generate_batch(
            prompts,
            transformers.GenerationConfig(max_new_tokens=_TOKENS, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(page_size=4, num_blocks=16, max_batch_tokens=_PREFILL),
        )
    shortfalls = []
    for prompt, result in zip(prompts, results.values(), strict=True):
        if result.error is not None:
            raise ValueError(result.error)
        answer = result.generated_tokens
        logits = stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        shortfalls.append(1 - logits[range(_TOKENS), answer] / logits.amax(1))
    return float(torch.cat(shortfalls).max())
