"""What a program may do with transformers' own attention modules still works with attention on Turnout."""

import copy
from unittest import mock

import pytest
import torch

import turnout
from models.support import load_stock
from models.test_generation import OPTIONS, TOKENS, assert_same_logits, prefill_then_decode

FUSED = ["gpt_oss", "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"]
IDS = TOKENS[:2]


@pytest.fixture
def models(saved, family):
    """The model on Turnout, and the stock one in fp32."""
    folder, _ = saved(family, attentive=True, **OPTIONS.get(family, {}))
    with torch.no_grad():
        exact = load_stock(folder, torch.float32, attn_implementation="eager")
        yield turnout.from_pretrained(folder, device="cpu"), exact


def attention_tensors(model):
    return {name: tensor for name, tensor in model.state_dict().items() if ".self_attn." in name}


def value_projection(model, layer=0):
    module = model.model.layers[layer].self_attn
    return module.v_proj if hasattr(module, "v_proj") else module.kv_a_proj_with_mqa


def assert_one_copy(model, is_joined=True):
    for layer in model.model.layers:
        parameters = list(layer.self_attn.parameters())
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in parameters}
        assert sum(storages.values()) == sum(each.nbytes for each in parameters)
        assert not is_joined or len(storages) < len(parameters)


@pytest.mark.parametrize("family", [*FUSED, "mixtral"])
def test_attention_weights(models):
    mask = torch.arange(40) >= torch.tensor([[0], [7]])
    ours, theirs = (each(IDS, attention_mask=mask, output_attentions=True) for each in models)
    assert len(ours.attentions) == len(theirs.attentions) > 0
    for actual, expected in zip(ours.attentions, theirs.attentions, strict=True):
        assert_same_logits(actual.transpose(1, 2)[mask], expected.transpose(1, 2)[mask])
    assert_same_logits(ours.logits[mask], theirs.logits[mask])

    options = {"output_attentions": True, "return_dict_in_generate": True, "do_sample": False}
    result = models[0].generate(IDS, max_new_tokens=2, **options)
    expected = models[1](result.sequences[:, :-1], output_attentions=True).attentions[-1][:, :, -1:]
    actual = result.attentions[1][-1]
    assert (actual - expected[..., -actual.shape[-1] :]).abs().sum(-1).median() < 0.1


@pytest.mark.parametrize("family", ["gpt_oss"])
def test_attention_weights_by_the_config(saved, family):
    model = turnout.from_pretrained(saved(family)[0], device="cpu", output_attentions=True)
    assert [each.shape for each in model(IDS).attentions] == [(2, 2, 40, 40)] * 2


@pytest.mark.parametrize("family", FUSED)
def test_the_implementation_can_be_changed_and_changed_back(models):
    model, exact = models
    expected, first = exact(IDS).logits, model(IDS).logits
    model.set_attn_implementation("eager")
    assert_same_logits(prefill_then_decode(model, IDS), expected)
    cache = model(IDS[:, :20]).past_key_values
    model.set_attn_implementation("turnout")
    assert_same_logits(model(IDS[:, 20:], past_key_values=cache).logits, expected[:, 20:])
    kind = type(value_projection(model))
    with mock.patch.object(kind, "forward", autospec=True, side_effect=kind.forward) as forward:
        assert torch.equal(model(IDS).logits, first)
    assert value_projection(model) not in [call.args[0] for call in forward.call_args_list]


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
def test_a_latent_cache_cannot_pass_to_the_stock_forward(models):
    model, _ = models
    cache = model(IDS).past_key_values
    with pytest.raises(ValueError, match='attn_implementation="eager"'):
        model(IDS, past_key_values=cache, output_attentions=True)
    assert cache.get_seq_length() == 40


@pytest.mark.parametrize("family", FUSED)
def test_the_weights_keep_their_names_and_are_held_once(models):
    model, exact = models
    expected = attention_tensors(exact)
    torch.testing.assert_close(attention_tensors(model), expected, rtol=0, atol=0, check_dtype=False)
    assert_one_copy(model)
    assert_one_copy(copy.deepcopy(model))
    for layer in model.model.layers:
        layer.self_attn.float().bfloat16()
    assert_one_copy(model)

    for assign in (False, True):
        for each in models:
            changed = {name: tensor.roll(1, 0) for name, tensor in attention_tensors(each).items()}
            each.load_state_dict(changed, strict=False, assign=assign)
        assert_same_logits(model(IDS).logits, exact(IDS).logits)
        assert_one_copy(model, is_joined=not assign)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "glm_moe_dsa"])
def test_hooks_and_adapters_on_a_projection_apply(models):
    model, exact = models
    before = model(IDS).logits
    hooks = [value_projection(each).register_forward_hook(lambda _, __, out: -out) for each in models]
    assert_same_logits(prefill_then_decode(model, IDS), exact(IDS).logits)
    for hook in hooks:
        hook.remove()
    assert torch.equal(model(IDS).logits, before)

    for each in models:
        name = next(name for name, module in each.named_modules() if module is value_projection(each, 1))
        each.set_submodule(name, torch.nn.Sequential(each.get_submodule(name), torch.nn.Tanh()))
    assert_same_logits(prefill_then_decode(model, IDS), exact(IDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral"])
def test_a_compiled_model_refuses_a_bias_in_the_mask(models):
    model, exact = models
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    mask = torch.full((2, 1, 40, 40), -torch.inf).triu(1)
    assert_same_logits(compiled(IDS, attention_mask=mask).logits, exact(IDS, attention_mask=mask).logits)
    with pytest.raises(RuntimeError, match="adds a bias"):
        compiled(IDS, attention_mask=mask - torch.arange(40) / 8)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_an_unused_choice_sees_no_key(models):
    """Early queries, and those after padding, have fewer keys than the indexer may choose."""
    mask = torch.arange(40) >= torch.tensor([[0], [30]])
    for weights in models[0](IDS, attention_mask=mask, output_attentions=True).attentions:
        seen = (weights > 0).any(1)[mask]
        visible = (torch.ones(40, 40, dtype=torch.bool).tril() & mask[:, None])[mask]
        assert not (seen & ~visible).any()
        assert torch.equal(seen.sum(1), visible.sum(1).clamp(max=24))


@pytest.mark.parametrize("family", ["glm_moe_dsa"])
def test_a_hook_on_the_indexer_is_called(models):
    chosen = []
    for each in models:
        each.model.layers[0].self_attn.indexer.register_forward_hook(lambda _, __, out: chosen.append(out))
        each(IDS)
    ours, theirs = (torch.zeros(2, 40, 40).scatter(2, each.long().clamp(min=0), 1).tril() for each in chosen)
    assert (ours * theirs).sum() > 0.95 * theirs.sum()
