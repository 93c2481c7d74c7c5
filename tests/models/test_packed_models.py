"""Models whose quantised linear layers stay packed, against their dense twins in transformers."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

import turnout
from models.engines import stepped_logits
from models.support import DEVICES, IDS, assert_same_model, relative_error
from turnout._layers.linear import PackedLinear
from turnout.checkpoint.loader import Source
from turnout.integrations.transformers import fusion, generic
from turnout.integrations.transformers.paged_model import PagedModel

# Each checkpoint's linear layers, and the launches for its first layer's projections of the stream.
CHECKPOINTS = {
    "gptq-v1": ("int4", 1),
    "awq": ("int4", 1),
    "modelopt-qwen-mxfp8": ("fp8", 1),
    "quark-qwen-nvfp4": ("nvfp4", 2),
    "modelopt-deepseek-mixed": ("fp8", 1),
    "quark-mxfp4-fp8-attention": ("fp8", 2),
    "compressed-int4-zeros-everywhere": ("int4", 1),
    "glm-5-fp8": ("fp8", 1),
}


@pytest.fixture(scope="module")
def loaded(quantized):
    """Do not change it."""
    return functools.cache(lambda name: turnout.from_pretrained(quantized(name)[0], device="cpu"))


@pytest.fixture(autouse=True)
def no_gradients_and_both_paths_on_any_cpu(monkeypatch):
    monkeypatch.setattr("turnout._layers.packed_product._CPU_TOKENS", 64)
    with torch.no_grad():
        yield


def packed(model):
    modules = model.named_modules()
    return {name: each.packed for name, each in modules if isinstance(each, PackedLinear) and each.packed}


def launches(model):
    return len(fusion.linears(model.model.layers[0].self_attn._groups()[0]))


def median_error(actual, expected):
    return ((actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_they_stay_packed_through_prefill_and_decode(quantized, name, device):
    folder, twin = quantized(name)
    model = turnout.from_pretrained(folder, device=device)
    weights = packed(model)
    assert (*{weight.format for weight in weights.values()}, launches(model)) == CHECKPOINTS[name]
    assert any(each.endswith("o_proj") for each in weights)
    # Memory, and not only the tensors' sizes: no view keeps a larger buffer alive.
    tensors = [tensor for weight in weights.values() for tensor in weight._parts().values()]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    values = sum(twin.get_submodule(each).weight.numel() for each in weights)
    assert sum(storages.values()) <= (1.15 if CHECKPOINTS[name][0] == "fp8" else 0.7) * values
    assert not any(each.removesuffix(".weight") in weights for each, _ in model.named_parameters())

    assert_same_model(model, twin)
    ids = torch.cat((IDS.flatten(), IDS.flatten().flip(0)))[:78]
    expected = twin(ids[None]).logits[0]
    assert median_error(model(ids[None].to(device)).logits[0], expected) < 0.025
    runner = PagedModel(model, pages=3, page_size=78, context=78)
    assert runner._fused is not None
    logits = stepped_logits(runner, ids, [66, 3, *[1] * 9])
    assert max(median_error(logits[rows], expected[rows]) for rows in (slice(66), slice(66, None))) < 0.025
    model.generate(IDS[:1].to(device), max_new_tokens=2)
    assert packed(model) == weights


def test_a_family_with_no_row_keeps_them_packed_too(quantized, loaded):
    folder, twin = quantized("compressed-int4-zeros-everywhere")
    model = generic.load_model(Source(folder), torch.device("cpu"))
    assert_same_model(model, twin)
    assert packed(model).keys() > packed(loaded("compressed-int4-zeros-everywhere")).keys()


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved_and_loaded])
@pytest.mark.parametrize("name", ["gptq-v1", "modelopt-deepseek-mixed"])
def test_a_copy_is_joined_and_takes_a_state_dict(loaded, name, duplicate):
    model = loaded(name)
    other, expected = duplicate(model), model(IDS).logits
    assert launches(other) == 1
    for weight in packed(other).values():
        weight.values.view(torch.uint8).zero_()
    assert not torch.equal(other(IDS).logits, expected)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(IDS).logits, expected)


def test_a_model_with_a_layer_of_the_users_own_is_moved_and_copied(loaded):
    model = copy.deepcopy(loaded("gptq-v1"))
    expected, attention = model(IDS).logits, model.model.layers[0].self_attn
    attention.v_proj = nn.Sequential(attention.v_proj)
    assert median_error(copy.deepcopy(model.to(model.dtype))(IDS).logits, expected.double()) < 0.025


@pytest.mark.gpu
def test_a_move_keeps_them_joined(quantized, loaded):
    model = copy.deepcopy(loaded("gptq-v1")).to("cuda")
    assert (launches(model), {weight.device.type for weight in packed(model).values()}) == (1, {"cuda"})
    assert_same_model(model, quantized("gptq-v1")[1])


def test_a_state_dict_with_dense_linears_loads_and_the_step_loop_follows(quantized, loaded):
    model, twin = copy.deepcopy(loaded("gptq-v1")), copy.deepcopy(quantized("gptq-v1")[1])
    runner = PagedModel(model, pages=3, page_size=24, context=24)
    name = "model.layers.0.self_attn.v_proj.weight"
    state = {key: value for key, value in model.state_dict().items() if not key.startswith(name)}
    model.load_state_dict(state | {name: twin.get_parameter(name).neg_().bfloat16()})
    assert_same_model(model, twin)
    assert median_error(stepped_logits(runner, IDS[0], [24]), twin(IDS[:1]).logits[0]) < 0.025


def test_it_compiles_whole(loaded):
    model = loaded("modelopt-deepseek-mixed")
    weights = packed(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert median_error(compiled(IDS, use_cache=False).logits, model(IDS).logits.double()) < 0.02
    assert packed(model) == weights


@pytest.mark.parametrize(
    ("targets", "unpacked"),
    [
        ({"target_modules": ["v_proj"]}, ("v_proj",)),
        ({"target_modules": [], "target_parameters": ["v_proj.weight"]}, ("v_proj",)),
        ({"target_modules": ["v_proj"], "modules_to_save": ["o_proj"]}, ("v_proj", "o_proj")),
    ],
)
def test_an_adapter_unpacks_only_its_targets_and_merges(quantized, loaded, tmp_path, targets, unpacked):
    peft = pytest.importorskip("peft")
    model, twin = copy.deepcopy(loaded("gptq-v1")), copy.deepcopy(quantized("gptq-v1")[1]).float()
    others, base = [name for name in packed(model) if not name.endswith(unpacked)], twin(IDS).logits
    torch.manual_seed(0)
    adapted = peft.get_peft_model(twin, peft.LoraConfig(r=4, init_lora_weights=False, **targets))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, 0, 0.1)
    adapted.save_pretrained(tmp_path)
    expected = adapted(IDS).logits
    assert relative_error(base, expected) > 0.1
    ours = peft.PeftModel.from_pretrained(model, tmp_path)
    assert median_error(ours(IDS).logits, expected) < 0.025
    merged = ours.merge_and_unload()
    assert median_error(merged(IDS).logits, expected) < 0.025
    assert list(packed(merged)) == others
