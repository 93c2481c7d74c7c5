"""Latent attention's norms take the config's epsilon. The latents here are small enough for it to matter."""

import pytest
import torch

import turnout
from models.support import DEVICES, IDS, LAYER, edited, load_stock
from models.test_attention import SPARSE, assert_matches_stock
from models.test_generation import assert_same_logits

FAMILIES = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"]


def small_latents(saved, folder, family, epsilon, **options):
    """The mean square of each norm's input is about 1e-6."""

    def shrink(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("q_a_proj.weight", "indexer.wk.weight")):
                tensor *= 2**-10
            elif name.endswith("kv_a_proj_with_mqa.weight"):
                tensor[:32] *= 2**-10
            elif name.endswith("k_norm.bias"):
                tensor *= 4

    return edited(saved(family, attentive=True, **options)[0], folder, {"rms_norm_eps": epsilon}, shrink)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_load_attention(saved, tmp_path, family, device):
    folder = small_latents(saved, tmp_path, family, 1e-5, **(SPARSE if family in FAMILIES[2:] else {}))
    assert_matches_stock(turnout.load_attention(folder, LAYER, device=device), load_stock(folder))


@pytest.mark.parametrize(("family", "default"), [("deepseek_v3", 1e-6), ("glm_moe_dsa", 1e-5)])
def test_a_config_without_the_key_has_its_familys_default(saved, tmp_path, family, default):
    folder = small_latents(saved, tmp_path / "stated", family, default, **(SPARSE if "glm" in family else {}))
    silent = edited(folder, tmp_path / "silent", {"rms_norm_eps": None})
    assert_matches_stock(turnout.load_attention(silent, LAYER), load_stock(folder))


def test_a_negative_epsilon_is_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="rms_norm_eps is -1; expected a finite number of at least 0"):
        turnout.load_attention(edited(saved("deepseek_v3")[0], tmp_path, {"rms_norm_eps": -1}), LAYER)


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained_on_either_forward(saved, tmp_path, family):
    folder = small_latents(saved, tmp_path, family, 1e-5)
    expected = load_stock(folder, torch.float32)(IDS).logits
    model = turnout.from_pretrained(folder, device="cpu")
    assert_same_logits(model(IDS).logits, expected)
    assert_same_logits(model(IDS, output_attentions=True).logits, expected)
    eager = turnout.from_pretrained(folder, device="cpu", attn_implementation="eager")
    assert_same_logits(eager(IDS).logits, expected)
