"""Runs each MoE family of the installed transformers on Turnout, against stock.

`python -m models.walk`, in tests/, rewrites the docs' list of families from what it finds.
"""

import contextlib
import copy
import json
import queue
import re
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

import oracle
import turnout
from models.small_models import FAMILIES, VOCABULARY, experts_of, small_model
from turnout._serve.engine import start_engine
from turnout._serve.interface import Sampling
from turnout.cli.options import causal_model
from turnout.integrations.transformers import experts, release
from turnout.integrations.transformers.blocks import TurnoutBlock
from turnout.integrations.transformers.packed import PackedExperts

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "families.md"
IDS = torch.randint(8, VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(0))
IS_NEWEST = transformers.__version__.startswith("{}.{}.".format(*release.NEWEST))
_PREFILL = 10
_BLOCK = 32
# Of the logits of two models in bf16. Each call of the experts is held to Turnout's own promise.
_TOLERANCE = 0.05
# As saved: one expert's matrix, or a stack of them.
_ROUTED = re.compile(
    r"(?<!shared_)experts\.(\d+\.\w+\.weight|\w+_proj|w\d+_weight|fc\d\.weight)$"
    r"|\.moe\.\w+_proj\.weight$|moe\.(in|out)put_linear\.weight$"
)

_TEMPLATE = """\
# Families of transformers

Of the {total} families in transformers {series} that have an experts class, {count} run them on Turnout.
Each is named by its folder in transformers. The [guide](../guide/transformers.md) shows how to run one.

`python -m models.walk`, in `tests/`, writes this page. It gives each family a small model with random
weights, and compares its prefill and decode with the stock model's, on the CPU and on text alone.

## On Turnout

All of these take `experts_implementation="turnout"`. The activation is what Turnout found in the small
model. `from_pretrained` keeps quantised experts packed, except where the table says that it does not.

| Family | Activation | `from_pretrained` puts on Turnout | `turnout generate` and `serve` |
|---|---|---|---|
{running}

## Declined

A stock model of these stays with transformers, and `from_pretrained` refuses it.

| Family | Reason |
|---|---|
{declined}
"""


class Row(NamedTuple):
    family: str
    activations: tuple[str, ...] = ()
    declined: str | None = None
    replaces_blocks: bool = False
    stays_packed: bool | None = None
    """None where the family's own row of the loader reads its formats."""
    serves: bool = False


@torch.no_grad()
def logits(model):
    """Of a prefill, and of each step of decode over the family's own cache, if it predicts tokens."""
    model = getattr(model, "thinker", model)
    torch.manual_seed(0)  # A diffusion model starts from noise.
    prefill = model(input_ids=IDS[:, :_PREFILL]).logits.flatten(0, 1)
    if not isinstance(model, transformers.GenerationMixin):
        return prefill.float(), None

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, IDS[:, ids.shape[1], None], 0)

    steps = model.generate(
        input_ids=IDS[:, :_PREFILL],
        attention_mask=torch.ones_like(IDS[:, :_PREFILL]),
        max_new_tokens=IDS.shape[1] - _PREFILL,
        logits_processor=[force],
        output_logits=True,
        return_dict_in_generate=True,
    ).logits
    return prefill.float(), torch.cat(steps[1:])


def distance(actual, expected):
    """By the median token of prefill or of decode: a near tie may send a few to other experts."""
    pairs = [(ours, theirs) for ours, theirs in zip(actual, expected, strict=True) if theirs is not None]
    errors = [((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median() for ours, theirs in pairs]
    return float(torch.stack(errors).max())


@contextlib.contextmanager
def checking_each_call(model):
    """Holds each call of the experts to the family's own loop in float64. Each must be a call of `moe`."""

    def check(module, arguments, keywords, result):
        x, ids, gates = (*arguments, *keywords.values())
        exact = copy.deepcopy(module).double()
        expected = type(module).forward.__wrapped__(exact, x.double(), ids, gates.double())
        assert expected.norm() > 0
        assert oracle.row_errors(result, expected).max() <= oracle.tolerance(x.dtype, x.shape[1], 32)
        checked.append(module)

    checked = []
    hooks = [module.register_forward_hook(check, with_kwargs=True) for module in experts_of(model)]
    with mock.patch.object(experts, "moe", wraps=turnout.moe) as kernel:
        yield
    assert kernel.call_count == len(checked) > 0
    for hook in hooks:
        hook.remove()


def as_fp8(folder, packed, twin):
    """Writes the routed experts and attention's output in FP8, and a dense twin of exactly their values."""
    tensors, values = load_file(folder / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for name, weight in list(tensors.items()):
        if _ROUTED.search(name) or (name.endswith("o_proj.weight") and weight.shape == (64, 64)):
            grid = (*weight.shape[:-2], *(extent // _BLOCK for extent in weight.shape[-2:]))
            scales = 2.0 ** torch.randint(-7, -3, grid, generator=generator)
            spread = scales.repeat_interleave(_BLOCK, -1).repeat_interleave(_BLOCK, -2)
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            values[name] = (tensors[name].float() * spread).to(weight.dtype)
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    for place, stored, settings in (
        (packed, tensors, config | {"quantization_config": scheme}),
        (twin, load_file(folder / "model.safetensors") | values, config),
    ):
        place.mkdir()
        save_file(stored, place / "model.safetensors", metadata={"format": "pt"})
        (place / "config.json").write_text(json.dumps(settings))


def served(model, prompt, count):
    """The greedy tokens of the engine that `turnout serve` and `turnout generate` start."""
    outputs, tokenizer = queue.SimpleQueue(), types.SimpleNamespace(eos_token_id=None, get_vocab=dict)
    model.generation_config.eos_token_id = None
    with contextlib.closing(start_engine(model, tokenizer, 64)) as engine:
        engine.submit(prompt, Sampling(count, 0.0), outputs.put)
        answer = [outputs.get(timeout=120)]
        while answer[-1].token is not None and answer[-1].finish_reason is None:
            answer.append(outputs.get(timeout=120))
    assert answer[-1].token is not None, answer[-1].error
    return [output.token for output in answer]


def _with_next_experts(model):
    wrong = copy.deepcopy(model)
    for module in experts_of(wrong):
        module.down_proj.data = module.down_proj.roll(1, 0)
    return wrong


def visit(family, folder):
    """Raises if a result is wrong."""
    stock = small_model(family)
    stock.save_pretrained(folder / "dense")
    try:
        loaded = turnout.from_pretrained(folder / "dense", device="cpu")
    except ValueError as error:
        reason = re.fullmatch(r".*, which declines (\w+), since it (.*)", str(error))
        if reason is None:
            raise
        if experts_of(stock):
            stock.set_experts_implementation("grouped_mm")
            expected = logits(stock)
            stock.set_experts_implementation("turnout")
            assert distance(logits(stock), expected) == 0
        return Row(family, declined=f"{reason[1]} {reason[2]}")

    expected = logits(stock)
    # Otherwise the logits could not tell.
    assert (error := distance(logits(_with_next_experts(stock)), expected)) > 2 * _TOLERANCE, error
    stock.set_experts_implementation("turnout")
    with checking_each_call(stock):
        assert (error := distance(logits(stock), expected)) < _TOLERANCE, error
    forms = tuple(dict.fromkeys(str(experts.form_of(module)) for module in experts_of(stock)))
    stock.set_experts_implementation("eager")
    assert (error := distance(logits(loaded), expected)) < _TOLERANCE, error

    replaces_blocks = any(isinstance(module, TurnoutBlock) for module in loaded.modules())
    stays_packed = None
    if not replaces_blocks:
        as_fp8(folder / "dense", folder / "fp8", folder / "twin")
        ours = turnout.from_pretrained(folder / "fp8", device="cpu")
        twin = type(stock).from_pretrained(folder / "twin", experts_implementation="eager")
        assert (error := distance(logits(ours), logits(twin))) < _TOLERANCE, error
        formats = [each.experts.down.format for each in ours.modules() if isinstance(each, PackedExperts)]
        stays_packed = set(formats) == {"fp8"} and not experts_of(ours)

    try:
        causal_model(str(folder / "dense"), None)
    except ValueError:
        return Row(family, forms, None, replaces_blocks, stays_packed)
    prompt = IDS[0, :_PREFILL].tolist()
    answer = served(loaded, prompt, 3)
    with torch.no_grad():
        scores = stock(input_ids=torch.tensor([prompt + answer])).logits[0, _PREFILL - 1 : -1].float()
    assert len(answer) == 3
    assert ((scores.amax(1) - scores[range(3), answer]) / scores.std(1)).median() < 0.1
    return Row(family, forms, None, replaces_blocks, stays_packed, serves=True)


def line(row):
    if row.declined:
        reason = re.sub(r"^\w+|\w+\.weight|experts_implementation", r"`\g<0>`", row.declined)
        return f"| `{row.family}` | {reason} |"
    loads = "Blocks and attention" if row.replaces_blocks else "Routed experts"
    loads += ", not packed" if row.stays_packed is False else ""
    return f"| `{row.family}` | {'; '.join(row.activations)} | {loads} | {'Yes' if row.serves else 'No'} |"


def page(rows):
    running = [row for row in rows if not row.declined]
    return _TEMPLATE.format(
        total=len(rows),
        series=".".join(transformers.__version__.split(".")[:2]),
        count=len(running),
        running="\n".join(map(line, running)),
        declined="\n".join(line(row) for row in rows if row.declined),
    )


def walk():
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            yield visit(family, Path(folder))


if __name__ == "__main__":
    PAGE.write_text(page(list(walk())))
