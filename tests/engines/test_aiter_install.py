"""`install`, alone and in front of a package that stands in for AITER, which needs an AMD GPU."""

import importlib
import importlib.util
import re
import sys
import types
from pathlib import Path

import pytest
import torch

from turnout.integrations import aiter as ours


def test_each_call_is_where_engines_import_it(no_aiter):
    ours.install()
    ours.install()
    import aiter
    from aiter.fused_moe import fused_moe
    from aiter.ops.flydsl.moe_common import GateMode
    from aiter.ops.triton.unified_attention import unified_attention

    assert (fused_moe, unified_attention) == (ours.fused_moe, ours.unified_attention)
    assert aiter.ops.triton.attention.fp8_mqa_logits.fp8_mqa_logits is ours.fp8_mqa_logits
    assert (aiter.QuantType(5).name, aiter.ActivationType(2).name) == ("per_128x128", "Swiglu")
    assert GateMode.INTERLEAVE.value == "interleave"
    assert aiter.dtypes.d_dtypes["fp8"] == aiter.dtypes.fp8 == torch.float8_e4m3fn
    assert importlib.util.find_spec("aiter.ops.triton.pa_mqa_logits") is not None
    assert aiter.mqa_logits.mqa_logits is ours.fp8_mqa_logits
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "aiter"]
    for name in set(ours.__all__) - {"install"}:
        assert any(getattr(module, name, None) is getattr(ours, name) for module in modules), name


def test_other_names_fail_as_imports_do(no_aiter):
    ours.install()
    with pytest.raises(ImportError, match="rms_norm"):
        from aiter import rms_norm  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match="tuned_gemm"):
        importlib.import_module("aiter.tuned_gemm")


def test_other_names_come_from_an_installed_aiter(no_aiter, tmp_path, monkeypatch):
    files = {
        "__init__.py": "class QuantType: ...\ndef rms_norm(): return 'norm'\ndef topk_softmax(): ...",
        "tuned_gemm.py": "def pack(s):\n from aiter.ops import shuffle\n return shuffle.shuffle_scale(s)",
        "ops/__init__.py": "",
        "ops/shuffle.py": "def shuffle_weight(x, **_): return 'theirs'\nshuffle_scale = shuffle_weight",
    }
    (tmp_path / "aiter/ops").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "aiter" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    ours.install()
    import aiter
    from aiter.mla import mla_decode_fwd
    from aiter.ops.shuffle import shuffle_scale, shuffle_weight
    from aiter.tuned_gemm import pack

    assert (aiter.topk_softmax, mla_decode_fwd) == (ours.topk_softmax, ours.mla_decode_fwd)
    assert aiter.rms_norm() == "norm"
    assert aiter.QuantType.__module__ == "aiter"
    # AITER's own kernels still get what they need: its late imports, and the shuffle of a lone matrix.
    experts = torch.zeros(2, 16, 32)
    assert shuffle_weight(experts, layout=(16, 16)) is shuffle_scale(experts) is experts
    assert shuffle_weight(experts[0], layout=(16, 16)) == pack(experts) == "theirs"


def test_the_example_runs(no_aiter):
    page = Path(__file__).parents[2] / "docs/guide/aiter.md"
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert names["out"].shape == names["x"].shape
    assert names["out"].float().norm() > 0


@pytest.mark.parametrize(
    ("card", "dtype"), [("gfx942:sramecc+:xnack-", torch.float8_e4m3fnuz), ("gfx950", torch.float8_e4m3fn)]
)
def test_fp8_is_the_cards_own(no_aiter, monkeypatch, card, dtype):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(gcnArchName=card)
    )
    ours.install()
    import aiter

    assert aiter.dtypes.d_dtypes["fp8"] == aiter.dtypes.fp8 == dtype
    rows, cache = torch.full((1, 576), 1.5).bfloat16(), torch.zeros(1, 1, 576, dtype=torch.uint8)
    aiter.concat_and_cache_mla(rows[:, :512], rows[:, 512:], cache, torch.tensor([0]), "fp8", torch.ones(1))
    assert (cache.view(dtype).float() == 1.5).all()
