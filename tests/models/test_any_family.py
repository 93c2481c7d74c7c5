"""`from_pretrained` and the commands, on families in which only the routed experts run on Turnout."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import turnout
from models import walk
from models.quantized import CHECKPOINTS
from models.small_models import small_model
from models.support import DEVICES, IDS, assert_same_model, edited, load_stock, relative_error, with_tokenizer
from turnout.checkpoint.loader import Source
from turnout.cli import options as cli_options
from turnout.integrations.transformers import generic, release, trial
from turnout.integrations.transformers.packed import PackedExperts

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A family with no row: dense, in FP8, and the dense twin of that."""
    root = tmp_path_factory.mktemp("solar_open")
    small_model("solar_open", num_hidden_layers=2).save_pretrained(root / "dense")
    walk.as_fp8(root / "dense", root / "fp8", root / "twin")
    return root / "dense", root / "fp8", root / "twin"


def load(folder, device="cpu", **options):
    return turnout.from_pretrained(folder, device=device, **options)


def packed(model):
    return [module.experts for module in model.modules() if isinstance(module, PackedExperts)]


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if "gpt-oss" not in name])
def test_every_format_stays_packed_without_its_row(quantized, name):
    """But for other quantisers' layouts of gpt-oss, which only that family's row knows."""
    folder, twin = quantized(name)
    model = generic.load_model(Source(folder), torch.device("cpu"))
    assert {experts.down.format for experts in packed(model)} == {CHECKPOINTS[name][0]}
    assert not any(".experts." in name for name, _ in model.named_parameters())
    assert_same_model(model, twin)


@pytest.mark.parametrize("device", DEVICES)
def test_it_says_what_runs_where(folders, device, capsys):
    model = load(folders[1], device, dtype=torch.float16)
    assert {each.dtype for name, each in model.named_parameters() if "mlp.gate" not in name} == {
        torch.float16
    }
    assert capsys.readouterr().err.splitlines()[-3:] == [
        f"Turnout runs the routed experts of 2 layers (fp8 experts, on {model.device}).",
        "transformers runs the rest of the model, with its routers and attention.",
        "2 quantised linear layers outside the experts stay packed.",
    ]
    assert_same_model(model, load_stock(folders[2]))


def test_a_dense_model_is_stock_and_saves(folders, tmp_path):
    with_settings = edited(folders[0], tmp_path / "source")
    (with_settings / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}))
    model = load(with_settings, num_experts_per_tok=3)
    assert model.get_experts_implementation() == {"": "turnout"}
    assert (model.generation_config.eos_token_id, model.name_or_path) == ([5, 6], str(with_settings))
    model.save_pretrained(tmp_path / "again")
    assert_same_model(model, load_stock(tmp_path / "again"))
    assert_same_model(model, load_stock(folders[0], num_experts_per_tok=3))


def test_overrides_reach_a_multimodal_models_text(tmp_path):
    small_model("qwen3_vl_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    assert load(tmp_path, num_experts_per_tok=3).model.language_model.layers[0].mlp.gate.top_k == 3


def test_a_multimodal_models_tie_reaches_its_text_model(tmp_path):
    small_model("qwen3_5_moe").save_pretrained(tmp_path / "source")
    model = load(
        edited(tmp_path / "source", tmp_path / "tied", {"tie_word_embeddings": True}, _drop("lm_head.weight"))
    )
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("layout", ["transposed", "unstacked"])
def test_other_layouts_of_stacked_experts(layout, tmp_path):
    """Qwen3-VL is published as [E, K, N], and quantisers give each expert its own modules."""
    stock = small_model("qwen3_vl_moe", num_hidden_layers=1)
    stock.save_pretrained(tmp_path / "dense", save_original_format=False)
    walk.as_fp8(tmp_path / "dense", tmp_path / "fp8", tmp_path / "twin")

    def rearrange(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack = tensors.pop(name)
            if layout == "transposed":
                tensors[name] = stack.mT.contiguous()
                continue
            module, _, parameter = name.rpartition(".")
            parts = ("gate_proj", "up_proj") if "gate_up" in parameter else ("down_proj",)
            for expert, matrix in enumerate(stack):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{module}.{expert}.{part}.weight{parameter.partition('_proj')[2]}"] = (
                        rows.clone()
                    )

    model = load(edited(tmp_path / "fp8", tmp_path / "edited", tensors=rearrange))
    assert [experts.down.format for experts in packed(model)] == ["fp8"]
    assert_same_model(model, type(stock).from_pretrained(tmp_path / "twin", experts_implementation="eager"))


@pytest.mark.skipif(not walk.IS_NEWEST, reason="The oldest release's own DeepSeek-V4 fails in bf16.")
def test_deepseek_v4_as_published(tmp_path):
    """Its routed experts are MXFP4 in int8, with scales named `scale`, under an FP8 config."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    small_model("deepseek_v4").save_pretrained(tmp_path / "dense")
    generator, values = torch.Generator().manual_seed(0), {}

    def pack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            rows, columns = tensors[name].shape
            codes = torch.randint(256, (1, rows, columns // 32, 16), generator=generator).byte()
            scales = torch.randint(121, 124, codes.shape[:3], generator=generator).byte()
            values[name] = convert_moe_packed_tensors(codes, scales)[0].T.contiguous()
            tensors[name] = codes.view(rows, -1).view(torch.int8)
            tensors[name.replace(".weight", ".scale")] = scales[0].view(torch.float8_e8m0fnu)

    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"quantization_config": scheme, "expert_dtype": "fp4"}
    model = load(edited(tmp_path / "dense", tmp_path / "packed", config, pack))
    twin = edited(tmp_path / "dense", tmp_path / "twin", tensors=lambda tensors: tensors.update(values))
    assert [(experts.down.format, experts.limit) for experts in packed(model)] == [("mxfp4", 10)] * 4
    assert_same_model(model, load_stock(twin, torch.float32))


@pytest.mark.skipif(not walk.IS_NEWEST, reason="The oldest release lacks the family.")
def test_a_layer_with_no_match_is_dequantised_for_transformers(tmp_path, capsys, caplog):
    """No kernel takes a negative limit."""
    stock = small_model("bailing_hybrid", expert_swiglu_limit_list=[0, 0, -2, 7])
    stock.save_pretrained(tmp_path / "dense")
    walk.as_fp8(tmp_path / "dense", tmp_path / "fp8", tmp_path / "twin")
    model = load(tmp_path / "fp8")
    assert [experts.activation for experts in packed(model)] == ["silu", "swiglu_step"]
    assert_same_model(model, load_stock(tmp_path / "twin", torch.float32))
    assert capsys.readouterr().err.count("transformers runs those of 1 layer, since what it computes") == 1
    assert not [record for record in caplog.records if record.name == "turnout"]


@pytest.mark.parametrize("source", [0, 1], ids=["dense", "fp8"])
@torch.no_grad()
def test_input_precision_is_applied(folders, source):
    native, rounded = (load(folders[source], input_precision=each) for each in ("native", "fp8"))
    assert [experts.input_precision for experts in packed(rounded)] == ["fp8"] * 2
    x, slots = torch.randn(9, 64).bfloat16(), (torch.arange(18).view(9, 2) % 4, torch.ones(9, 2))
    results = (model.model.layers[1].mlp.experts(x, *slots) for model in (rounded, native))
    assert 0.01 < relative_error(*results) < 0.1


@torch.no_grad()
def test_packed_experts_are_copied_loaded_and_cast(folders, tmp_path):
    model, stock = load(folders[1]), load_stock(folders[2])
    torch.save(model, tmp_path / "model.pt")
    other = torch.load(tmp_path / "model.pt", weights_only=False)
    for tensor in other.state_dict().values():
        tensor.zero_()
    with pytest.raises(RuntimeError, match="gate_up_proj, which is of another kind"):
        other.load_state_dict(stock.state_dict(), strict=False)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(IDS).logits, model(IDS).logits)
    assert_same_model(torch.nn.Module.half(copy.deepcopy(model)).share_memory(), stock)
    assert_same_model(torch.compile(model, fullgraph=True, backend="eager"), stock)
    assert {experts.device.type for experts in packed(model.to("meta"))} == {"meta"}


def test_packed_experts_refuse_training_tracing_and_saving(folders, tmp_path):
    model = load(folders[1])
    with pytest.raises(RuntimeError, match="Turnout is for inference"):
        model(IDS, labels=IDS).loss.backward()
    with pytest.raises(RuntimeError, match="make_fx cannot follow packed experts"):
        make_fx(model.model.layers[0].mlp)(torch.ones(1, 2, 64).bfloat16())
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path)


@torch.no_grad()
def test_adapters_are_applied_or_refused(folders, tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(name, **targets):
        torch.manual_seed(0)
        config = peft.LoraConfig(init_lora_weights=False, lora_alpha=64, **targets)
        stock = peft.get_peft_model(load_stock(folders[2], torch.bfloat16), config)
        stock.save_pretrained(tmp_path / name)
        return tmp_path / name, stock.merge_and_unload()

    on_experts, expected = adapted("experts", target_modules=[], target_parameters=["experts.down_proj"])
    for source in folders[1:]:
        shutil.copytree(source, tmp_path / source.name)
        shutil.copytree(on_experts, tmp_path / source.name, dirs_exist_ok=True)
    assert_same_model(load(tmp_path / "twin"), expected)
    with pytest.raises(ValueError, match=r"targets model\.layers\.0\.mlp\.experts\."):
        load(tmp_path / "fp8")
    model = load(folders[1])
    with pytest.raises(ValueError, match=r"targets .*mlp\.experts\."):
        peft.PeftModel.from_pretrained(model, on_experts)
    on_attention, expected = adapted("attention", target_modules=["v_proj", "o_proj"])
    assert relative_error(model(IDS).logits, expected(IDS).logits) > 0.1
    assert_same_model(peft.PeftModel.from_pretrained(model, on_attention), expected)


def _drop(*names):
    return lambda tensors: [tensors.pop(name) for name in names]


def _set(name, tensor):
    return lambda tensors: tensors.update({name: tensor})


@pytest.mark.parametrize(
    ("source", "config", "tensors", "words"),
    [
        (0, {"model_type": "absent"}, None, "model_type is 'absent'; expected one that transformers"),
        (0, {"model_type": "llama"}, None, "has no MoE layer"),
        (0, {"hidden_act": "tanh"}, None, "declines SolarOpenExperts, since what it computes"),
        (0, {"moe_intermediate_size": 20}, None, "declines SolarOpenExperts, since .* multiple of 8"),
        (0, {"hidden_size": "wide"}, None, "transformers cannot use its config.json"),
        (0, None, _drop("model.norm.weight"), "has no tensor model.norm.weight"),
        (0, None, _drop(EXPERT), r"has 7 matrices for model\.layers\.1\.mlp\.experts\.gate_up_proj"),
        (0, None, _set(EXPERT, torch.ones(3, 64)), r"2\.up_proj\.weight has shape \[3, 64\]"),
        (0, None, _set("model.norm.weight", torch.ones(3)), r"norm.weight has shape \[3\]; expected \[64\]"),
        (1, None, _set("model.norm.weight", torch.ones(3)), r"norm.weight has shape \[3\]; expected \[64\]"),
        (1, None, _drop(EXPERT, f"{EXPERT}_scale_inv"), "has 7 matrices for"),
        (1, None, _drop(f"{EXPERT}_scale_inv"), r"2\.up_proj\.weight is F8_E4M3; expected BF16"),
        (1, None, _set(f"{EXPERT}_zero_point", torch.ones(1)), "zero_point, which Turnout does not apply"),
        (1, None, _set(EXPERT.replace("weight", "bias"), torch.ones(96)), "bias, which Turnout does not"),
        (1, {"quantization_config": None}, None, "has scales that config.json does not account for"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folders, tmp_path, source, config, tensors, words):
    with pytest.raises(ValueError, match=words):
        load(edited(folders[source], tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attn_implementation": "turnout"}, "expected one of transformers' own for solar_open"),
        ({"load_in_4bit": True}, "does not apply load_in_4bit"),
        ({"input_precision": "fp4"}, "input_precision"),
    ],
)
def test_an_option_that_is_not_applied_is_refused(folders, options, words):
    with pytest.raises(ValueError, match=words):
        load(folders[0], **options)


def test_a_bad_generation_config_is_named(folders, tmp_path):
    with pytest.raises(TypeError, match=r"generation_config .* expected a transformers\.GenerationConfig"):
        load(folders[0], generation_config={"max_new_tokens": 3})
    (edited(folders[0], tmp_path) / "generation_config.json").write_text('{"max_new_tokens": "many"}')
    with pytest.raises(ValueError, match=r"transformers cannot use its generation_config\.json"):
        load(tmp_path)


def test_layers_for_multi_token_prediction_are_left_out(folders, tmp_path, capsys):
    def add(tensors):
        tensors |= {
            name.replace(".1.", ".2.", 1): each.clone()
            for name, each in tensors.items()
            if "layers.1." in name
        }

    assert_same_model(load(edited(folders[1], tmp_path, tensors=add)), load_stock(folders[2]))
    assert "SolarOpenForCausalLM runs without" in capsys.readouterr().err


def test_an_untested_release_has_a_trial(folders, monkeypatch, capsys):
    monkeypatch.setattr(trial, "_passed", set())
    monkeypatch.setattr(release, "installed", lambda: "5.99.0")
    with monkeypatch.context() as moved:
        moved.setattr(PackedExperts, "forward", lambda _, x, *__: x)
        with pytest.raises(RuntimeError, match=r"moved, for a small model's experts alone gave .* logits"):
            load(folders[0])
    load(folders[0])
    assert "passed a trial of a small model's experts alone" in capsys.readouterr().err


def test_the_commands_run_it(folders, tmp_path, cli):
    folder = with_tokenizer(edited(folders[1], tmp_path / "fp8"))
    status, output, _ = cli("generate", folder, "[/w7] [/w9] [/w30]", "-n", 1, "--device", "cpu")
    with torch.no_grad():
        best = int(load_stock(folders[2])(torch.tensor([[7, 9, 30]])).logits[0, -1].argmax())
    assert (status, output.strip()) == (0, f"[/w{best}]" if best < 64 else "")

    small_model("openai_privacy_filter", num_hidden_layers=1).save_pretrained(tmp_path / "classifier")
    status, _, errors = cli("generate", with_tokenizer(tmp_path / "classifier"), "[/w7]")
    assert status != 0
    assert "expected a model that predicts each next token" in " ".join(errors.split())


def test_the_commands_run_qwen3_5_with_its_own_tokenizer(tmp_path, cli):
    """transformers reads any tokenizer file of this family as byte-level BPE."""
    stock = small_model("qwen3_5_moe", num_experts_per_tok=4)  # All, so that no near tie can decide.
    stock.save_pretrained(tmp_path)
    status, _, errors = cli("generate", with_tokenizer(tmp_path), "[/w7]")
    assert status != 0
    assert "its tokenizer gives no tokens for PROMPT" in " ".join(errors.split())

    pieces = ["<|endoftext|>", *map(chr, range(33, 127))]
    tokenizer = transformers.Qwen3_5Tokenizer({piece: n for n, piece in enumerate(pieces)}, [])
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(text := "A-train-passes-the-turnout")
    ids = torch.tensor([tokenizer.encode(text)])
    with torch.no_grad():
        expected = stock(input_ids=ids, labels=ids)
    status, output, _ = cli("generate", tmp_path, text, "-n", 1, "--device", "cpu")
    scores = expected.logits[0, -1]
    assert status == 0
    assert scores.max() - scores[pieces.index(output.strip())] < 0.1 * scores.std()
    figures = tmp_path / "figures.json"
    assert cli("compare", tmp_path, tmp_path, tmp_path / "text.txt", "--json", figures)[0] == 0
    perplexity = json.loads(figures.read_text())["reference_perplexity"]
    assert perplexity == pytest.approx(float(expected.loss.exp()), rel=0.005)


@pytest.mark.skipif(not walk.IS_NEWEST, reason="The oldest release lacks the family.")
def test_a_tokenizer_that_transformers_corrects_by_the_checkpoints_name(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "stepfun-ai/Step-3.7-Flash"
    (tmp_path / name).parent.mkdir()
    folder = with_tokenizer(edited(folders[0], tmp_path / name, {"model_type": "mellum"}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    assert cli_options.tokenizer(cli_options.causal_model(name, None)).encode("[/w7] [/w9]") == [7, 9]
