"""peft's adapters are applied, or refused by name. What peft does to the stock model is the oracle."""

import copy
import shutil

import peft
import pytest
import torch

import turnout
from models.support import CONFIGS, DEVICES, IDS, assert_close, block_of, load_stock, stock_case
from models.test_generation import OPTIONS, assert_same_logits, token_errors

ATTENTION = r".*self_attn\.(q_proj|v_proj|q_a_proj|kv_b_proj|o_proj)"


def lora(**options):
    return peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **options)


@pytest.fixture
def folder(saved, family):
    with torch.no_grad():
        yield saved(family, attentive=True, **OPTIONS.get(family, {}))[0]


def trained(folder, config, path):
    """Saves an adapter of the stock model, and returns the logits with it."""
    torch.manual_seed(0)
    model = peft.get_peft_model(load_stock(folder, torch.float32), config).eval()
    model.save_pretrained(path)
    return model(IDS).logits


def embedded(folder, adapter):
    shutil.copytree(folder, adapter, dirs_exist_ok=True)
    return adapter


@pytest.mark.parametrize("family", CONFIGS)
def test_an_adapter_is_refused_exactly_where_it_changes_a_stock_block(folder):
    model, stock = turnout.from_pretrained(folder, device="cpu"), load_stock(folder, torch.float32)
    before, modules = model(IDS).logits, dict(model.named_modules())
    block = next(name for name, module in stock.named_modules() if module is block_of(stock))
    for config in [
        lora(target_modules="all-linear"),
        lora(target_modules=["o_proj"], target_parameters=["experts.gate_up_proj"]),
        lora(target_modules=["o_proj"], target_parameters=["gate.weight", "router.weight"]),
        lora(target_modules=["o_proj", "down_proj"]),
        lora(target_modules=r".*(o_proj|shared_expert_gate|shared_experts\.down_proj)"),
        lora(target_modules=["o_proj"], modules_to_save=["experts"]),
        lora(target_modules=["o_proj"], modules_to_save=["lm_head"]),
        peft.IA3Config(target_modules=["o_proj", "up_proj"], feedforward_modules=["up_proj"]),
    ]:
        adapted = peft.inject_adapter_in_model(copy.deepcopy(config), copy.deepcopy(stock))
        if list(adapted.get_submodule(block).state_dict()) == list(block_of(stock).state_dict()):
            peft.get_peft_model(copy.deepcopy(model), config)
            continue
        with pytest.raises(
            ValueError, match=r"'default' targets model\.layers\.\d\.(mlp|block_sparse_moe)\."
        ):
            peft.get_peft_model(model, config)
        assert dict(model.named_modules()) == modules
    assert torch.equal(model(IDS).logits, before)


@pytest.mark.parametrize("family", ["qwen3_moe"])
def test_every_way_in_refuses_and_leaves_the_model_usable(folder, tmp_path):
    config = lora(target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj"])
    trained(folder, copy.deepcopy(config), tmp_path / "experts")
    expected = trained(folder, lora(target_modules=ATTENTION), tmp_path / "attention")
    model = turnout.from_pretrained(folder, device="cpu")
    weights = {
        "model.layers.1.mlp.experts.lora_A.weight": None,
        "model.layers.1.self_attn.q_proj.lora_A.weight": None,
    }
    ways = [
        lambda: peft.PeftModel.from_pretrained(model, tmp_path / "experts", "experts"),
        lambda: peft.get_peft_model(model, config, "experts", mixed=True),
        lambda: peft.inject_adapter_in_model(config, model.model, "experts"),
        lambda: peft.inject_adapter_in_model(
            lora(target_modules=["q_proj"]), model, "experts", state_dict=weights
        ),
        lambda: model.add_adapter(config, "experts"),
        lambda: model.load_adapter(str(tmp_path / "experts"), "experts"),
    ]
    for way in ways:
        with pytest.raises(ValueError, match=r"'experts' targets .*layers\.1\.mlp\.experts\."):
            way()
    model.load_adapter(str(tmp_path / "attention"))
    with pytest.raises(ValueError, match="gate_up_proj"):
        ways[-1]()
    assert list(model.peft_config) == ["default"]
    assert_same_logits(model(IDS).logits, expected)

    with pytest.raises(FileNotFoundError, match=r"holds a peft adapter .* call model\.load_adapter"):
        turnout.from_pretrained(tmp_path / "experts", device="cpu")
    with pytest.raises(ValueError, match="gate_up_proj"):
        turnout.from_pretrained(embedded(folder, tmp_path / "experts"), device="cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_an_adapter_on_attention_applies_and_merges(folder, tmp_path, device):
    expected, ids = trained(folder, lora(target_modules=ATTENTION), tmp_path), IDS.to(device)
    model = turnout.from_pretrained(folder, device=device)
    assert token_errors(model(ids).logits, expected).median() > 0.2
    for safely in (False, True):
        adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
        assert_same_logits(adapted(ids).logits, expected)
        assert_same_logits(adapted.merge_and_unload(safe_merge=safely)(ids).logits, expected)
    whole = turnout.from_pretrained(embedded(folder, tmp_path), device=device)
    assert_same_logits(whole(ids).logits, expected)
    assert whole.name_or_path == str(tmp_path)


@pytest.mark.parametrize("family", ["mixtral"])
def test_training_an_adapter_is_refused(folder):
    config = lora(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(turnout.from_pretrained(folder, device="cpu"), config)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="for inference"):
        model(IDS).logits.sum().backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe", "deepseek_v3"])
def test_a_hook_on_the_router_applies(folder, device):
    def next_experts(router, arguments, outputs):
        return tuple(
            each if each.is_floating_point() else (each + 1) % router.num_experts for each in outputs
        )

    ours, stock = block_of(turnout.from_pretrained(folder, device=device)), block_of(load_stock(folder))
    for router in (ours.router, getattr(stock, "router", None) or stock.gate):
        router.register_forward_hook(next_experts)
    x, expected = stock_case(stock)
    assert_close(ours(x[None].to(device))[0].cpu(), expected, narrowest=64)
