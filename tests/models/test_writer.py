"""`turnout quantize`'s checkpoints, read back by Turnout and by transformers."""

import copy
import hashlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import turnout
from models.quantized import FIXTURES
from models.support import (
    DEVICES,
    LAYER,
    assert_close,
    assert_same_model,
    block_of,
    edited,
    load_stock,
    relative_error,
    run,
    stock_case,
)
from turnout.checkpoint.loader import Checkpoint
from turnout.checkpoint.writer import write_quantized

# Round-to-nearest on Gaussian weights loses about 11% in MXFP4 and 2.7% in FP8.
WEIGHT_ERROR = {"mxfp4": (0.08, 0.14), "fp8": (0.02, 0.035)}


def write(source, folder, format, device="cpu", **options):
    write_quantized(Checkpoint(source), folder, format, torch.device(device), **options)
    return folder


def tensors_of(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("gpt_oss", "mxfp4"),
        *((family, format) for family in ("mixtral", "granitemoe", "qwen2_moe") for format in WEIGHT_ERROR),
    ],
)
def test_only_the_experts_change(saved, tmp_path, family, format, device):
    source, _ = saved(family)
    folder = write(source, tmp_path / "out", format, device)
    before, after = (turnout.load_layer(each, LAYER).experts for each in (source, folder))
    assert after.count == before.count
    for old, new in ((before.gate_up, after.gate_up), (before.down, after.down)):
        assert new.format == format
        low, high = WEIGHT_ERROR[format]
        assert low < relative_error(new.dequantize(), old.values) < high
    stored = tensors_of(folder)
    for name, tensor in tensors_of(source).items():
        if name.endswith("bias") or not any(
            part in name for part in ("expert.", "experts.", "block_sparse_moe")
        ):
            assert torch.equal(stored[name], tensor), name
    assert (folder / "generation_config.json").is_file()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("gpt_oss", "mxfp4"),
        *((family, format) for family in ("mixtral", "qwen3_moe", "deepseek_v3") for format in WEIGHT_ERROR),
        *((family, format) for family in ("glm4_moe_lite", "qwen3_next") for format in WEIGHT_ERROR),
    ],
)
def test_transformers_reads_the_same_values(saved, tmp_path, family, format):
    folder = write(saved(family)[0], tmp_path / "out", format)
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    if method == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    settings = {
        "mxfp4": transformers.Mxfp4Config,
        "fp8": transformers.FineGrainedFP8Config,
        "compressed-tensors": transformers.CompressedTensorsConfig,
    }[method](dequantize=True)
    dtype = torch.float32 if format == "fp8" else torch.bfloat16
    stock, report = load_stock(folder, dtype, quantization_config=settings, output_loading_info=True)
    assert not report["missing_keys"]
    x, expected = stock_case(block_of(stock))
    assert_close(run(turnout.load_layer(folder, LAYER), x), expected)


def test_transformers_reads_sizes_that_end_inside_a_block(saved, tmp_path):
    def grow(tensors):
        """So that neighbouring blocks have very different scales."""
        for name in [name for name in tensors if name.endswith("up_proj.weight")]:
            tensors[name][128:] *= 8

    source = edited(saved("olmoe", intermediate_size=192)[0], tmp_path / "source", tensors=grow)
    folder = write(source, tmp_path / "out", "fp8")
    stock = load_stock(
        folder, torch.float32, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert (
        relative_error(
            block_of(stock).experts.gate_up_proj.data, block_of(load_stock(source)).experts.gate_up_proj.data
        )
        < 0.035
    )
    x, expected = stock_case(block_of(stock))
    assert_close(run(turnout.load_layer(folder, LAYER), x), expected)


@pytest.mark.parametrize("format", WEIGHT_ERROR)
def test_transformers_refuses_granite(saved, tmp_path, format):
    source, stock = saved("granitemoe")
    folder = write(source, tmp_path, format)
    if format == "mxfp4":
        pytest.importorskip("compressed_tensors")
    for model_class in (transformers.AutoModelForCausalLM, transformers.GraniteMoeForCausalLM):
        with pytest.raises(
            ValueError, match=r"cannot read .* experts\. Load it with turnout\.from_pretrained"
        ):
            model_class.from_pretrained(folder)
    twin = copy.deepcopy(stock)
    for layer in range(2):
        ours, theirs = turnout.load_layer(folder, layer).experts, block_of(twin, layer).experts
        theirs.gate_up_proj.data.copy_(ours.gate_up.dequantize())
        theirs.down_proj.data.copy_(ours.down.dequantize())
    assert_same_model(turnout.from_pretrained(folder, device="cpu"), twin)


@pytest.mark.parametrize("format", WEIGHT_ERROR)
def test_granite_in_its_first_layout_still_loads(format):
    """Release 0.1.0 wrote these from `source`, and `expected` is what it read back."""
    root = FIXTURES / "granite-first-layout"
    expected = load_file(root / "expected.safetensors")
    experts, stock = turnout.load_layer(root / format, 0).experts, load_stock(root / "source")
    theirs = block_of(stock, 0).experts
    for name, weight in (("gate_up", experts.gate_up), ("down", experts.down)):
        assert torch.equal(weight.dequantize(), expected[f"{format}.{name}"])
        getattr(theirs, f"{name}_proj").data.copy_(expected[f"{format}.{name}"])
    assert_same_model(turnout.from_pretrained(root / format, device="cpu"), stock)


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("gpt_oss-mxfp4", "e3c038b69c947316"),
        ("qwen3_moe-mxfp4", "d1383756a431f245"),
        ("qwen3_moe-fp8", "312f0439de519aaf"),
    ],
)
def test_other_checkpoints_of_the_first_release_still_load(name, digest):
    """Release 0.1.0 wrote these, and read back values with this digest. The FP8 one has partial blocks."""
    model = turnout.from_pretrained(FIXTURES / "quantized-by-0.1.0" / name, device="cpu")
    experts = block_of(model, 0).layer.experts
    values = b"".join(weight.dequantize().numpy().tobytes() for weight in (experts.gate_up, experts.down))
    assert hashlib.sha256(values).hexdigest().startswith(digest)
    assert model(torch.tensor([[1, 2, 3]])).logits.float().norm() > 0


def test_a_failure_leaves_nothing_behind(saved, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.experts.2.down_proj.weight"][0, 0] = torch.inf

    def interrupted(parts):
        yield from parts[:2]
        raise KeyboardInterrupt

    source = edited(saved("olmoe")[0], tmp_path / "source", tensors=spoil)
    with pytest.raises(ValueError, match=r"experts\.2\.down_proj holds NaN or infinity"):
        write(source, tmp_path / "out", "fp8")
    with pytest.raises(KeyboardInterrupt):
        write(source, tmp_path / "out", "fp8", track=interrupted)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_refusals(saved, quantized, tmp_path):
    with pytest.raises(ValueError, match="expected 'mxfp4' for gpt_oss"):
        write(saved("gpt_oss")[0], tmp_path, "fp8")
    with pytest.raises(ValueError, match="quantised already"):
        write(quantized("openai-mxfp4")[0], tmp_path, "mxfp4")
    with pytest.raises(ValueError, match="expected multiples of 32"):
        write(saved("olmoe", intermediate_size=40)[0], tmp_path, "mxfp4")
    with pytest.raises(FileNotFoundError, match="parent to exist"):
        write(saved("olmoe")[0], tmp_path / "a" / "b", "mxfp4")
    assert not list(tmp_path.iterdir())
    assert (write(saved("olmoe")[0], tmp_path, "mxfp4") / "config.json").is_file()
