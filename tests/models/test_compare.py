"""`turnout compare`, against stock transformers in float64; and the error that `turnout quantize` reports."""

import copy
import json
import os
import re
import shlex
import threading
import weakref
from array import array

import pytest
import tokenizers
import torch
import transformers
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import cross_entropy

import turnout.integrations.transformers
from models.small_models import small_model
from models.support import DEVICES, block_of, edited, make_model, relative_error, with_tokenizer
from turnout._compare import predictions, text
from turnout._compare.figures import figures

IDS = torch.randint(2, 64, (301,), generator=torch.Generator().manual_seed(0))
PROSE = "Die Weiche ist das teuerste Stück des Gleises.\nA train passes,  in 3 seconds.\n\n転轍機 🚂 "
BOS = 1


def words(ids):
    return " ".join(f"[/w{n}]" for n in ids.tolist())


def retokenized(source, folder, change):
    path = edited(source, folder) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    change(tokenizer)
    tokenizer.save(str(path))
    return folder


def add_bos(tokenizer):
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[/w1] $A", special_tokens=[("[/w1]", BOS)]
    )


@torch.no_grad()
def make_pair(folder, family, **config):
    """Models whose predictions are sharp, follow the context, and differ. No near tie picks an expert."""
    first = make_model(family, attentive=True, tie_word_embeddings=False, num_experts_per_tok=6, **config)
    first.lm_head.weight.normal_(0, 0.15 * config.get("logits_scaling", 1))
    second = copy.deepcopy(first)
    second.lm_head.weight.mul_(0.5)
    down = block_of(second).experts.down_proj
    down.add_(torch.randn_like(down) * down.std() * 4)
    for name, model in (("first", first), ("second", second)):
        model.save_pretrained(folder / name)
        with_tokenizer(folder / name)
    (folder / "text.txt").write_text(words(IDS))
    return [folder / name for name in ("first", "second", "text.txt")], (first.double(), second.double())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("pair"), "granitemoe", logits_scaling=6.0)


@torch.no_grad()
def stock_figures(models, ids, window, start=()):
    start = torch.tensor(start, dtype=torch.int64)
    inputs = [torch.cat((start, part)) for part in ids[:-1].split(window - len(start))]
    p, q = (torch.cat([model(each[None]).logits[0, len(start) :] for each in inputs]) for model in models)
    kl = kl_divergence(Categorical(logits=p), Categorical(logits=q))
    losses = [cross_entropy(logits, ids[1:], reduction="none") for logits in (p, q)]
    change = losses[1] - losses[0]
    return {
        "tokens": len(change),
        "reference_perplexity": float(losses[0].mean().exp()),
        "other_perplexity": float(losses[1].mean().exp()),
        "perplexity_change": float(change.mean().exp() - 1),
        "perplexity_change_error": float(change.mean().exp() * change.std() / len(change) ** 0.5),
        "mean_kl": float(kl.mean()),
        "max_kl": float(kl.max()),
        "top1_agreement": float((p.argmax(1) == q.argmax(1)).double().mean()),
    }


def run(cli, tmp_path, *arguments):
    status, out, err = cli("compare", *arguments, "--json", tmp_path / "out.json")
    assert status == 0, err
    return json.loads((tmp_path / "out.json").read_text()), out


def assert_figures(actual, expected):
    """fp16 activations move each by about 0.1%, and may flip a tie for the top token."""
    assert 0.1 < expected["top1_agreement"] < 0.9
    assert expected["mean_kl"] > 0.1
    for name, value in expected.items():
        slack = 1.5 / expected["tokens"] if name == "top1_agreement" else 0
        assert actual[name] == pytest.approx(value, rel=0 if name == "tokens" else 0.005, abs=slack), name


@pytest.mark.parametrize("device", DEVICES)
def test_figures_are_those_of_stock_transformers(cli, pair, tmp_path, monkeypatch, device):
    monkeypatch.setattr(predictions, "_LOGITS_AT_ONCE", 64 * 7)
    result, out = run(cli, tmp_path, *pair[0], "--window", 32, "--dtype", "fp16", "--device", device)
    assert_figures(result, stock_figures(pair[1], IDS, 32))
    assert (result["whole_text"], result["window"], result["other"]["dtype"]) == (True, 32, "float16")
    shown = "{reference_perplexity:.3f} {other_perplexity:.3f} {mean_kl:.3g} {top1_agreement:.2%}"
    assert re.search(".*".join(["300, from all of", *shown.format(**result).split()]), out, re.DOTALL)


def test_each_window_starts_as_a_text_does_and_the_limit_holds(cli, tmp_path):
    (*folders, file), models = make_pair(tmp_path, "gpt_oss", max_position_embeddings=8)
    folders = [retokenized(each, tmp_path / f"{each.name}-bos", add_bos) for each in folders]
    result, out = run(cli, tmp_path, *folders, file, "-n", 200, "--dtype", "fp16")
    assert_figures(result, stock_figures(models, IDS[:201], 8, [BOS]))
    assert not result["whole_text"]
    assert "200, from the start of" in out


def test_a_model_equals_itself_unless_its_inputs_are_quantised(cli, pair, tmp_path):
    first, _, file = pair[0]
    same, _ = run(cli, tmp_path, first, first, file, "-n", 1)
    names = "tokens", "mean_kl", "perplexity_change", "perplexity_change_error", "top1_agreement"
    assert [same[name] for name in names] == [1, 0, 0, None, 1]
    assert 0 < run(cli, tmp_path, first, first, file, "--input-precision", "fp8")[0]["mean_kl"] < 0.01


def test_one_decoder_and_few_logits_are_held_at_a_time(cli, pair, tmp_path, monkeypatch):
    load, layers, rows = turnout.integrations.transformers.from_pretrained, [], []

    def watched(*arguments, **options):
        assert [each() for each in layers if each() is not None] == []
        model = load(*arguments, **options)
        layers.extend(map(weakref.ref, model.model.layers.modules()))
        model.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(logits.shape[1]))
        return model

    monkeypatch.setattr(turnout.integrations.transformers, "from_pretrained", watched)
    monkeypatch.setattr(predictions, "_LOGITS_AT_ONCE", 64 * 7)
    run(cli, tmp_path, *pair[0])
    assert (max(rows), sum(rows)) == (7, 2 * 300)


@pytest.mark.parametrize("family", ["gemma4", "llama4", "dbrx"])
def test_the_head_gives_the_logits_of_a_model_laid_out_otherwise(tmp_path, family):
    model, tokens = small_model(family).float(), text.Tokens([], array("i", IDS[:9].tolist()), True)
    windows = tokens.windows(8)
    expected = model(input_ids=IDS[None, :8]).logits[0].log_softmax(1)
    with (tmp_path / "hidden").open("w+b") as file:
        (actual,) = predictions.Predictions(family, model, tokens, windows, file).log_probabilities(windows)
    torch.testing.assert_close(actual, expected)


def test_a_token_that_the_reference_rules_out_adds_no_divergence():
    p, q = torch.tensor([[0.5, 0.5, 0.0], [0.25, 0.75, 0.0]]).log()[:, None, None]
    result = figures(torch.tensor([0]), p, q)
    assert (result.reference_perplexity, result.other_perplexity) == pytest.approx((2, 4))
    assert result.mean_kl == pytest.approx(0.143841, rel=1e-5)  # log(4 / 3) / 2


def trained(style):
    """Byte-level, or in SentencePiece's way, which puts a space before the text."""
    tokenizer, splits = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    if style == "bytes":
        tokenizer.pre_tokenizer = splits.ByteLevel(add_prefix_space=False)
    else:
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            tokenizers.normalizers.Prepend(" "),
            splits.Metaspace(),
        )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=splits.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


def read(path, tokenizer, limit=10**6):
    return text.read_tokens(path, [("first", tokenizer), ("second", tokenizer)], limit).ids.tolist()


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_gives_the_same_tokens_however_it_is_saved_and_sliced(
    tmp_path, monkeypatch, style, encoding, newline
):
    monkeypatch.setattr(text, "_SLICE", 50)
    (tmp_path / "text").write_text(PROSE * 20, encoding, newline=newline)
    tokenizer = trained(style)
    assert read(tmp_path / "text", tokenizer) == tokenizer.encode(PROSE * 20)


def test_a_control_token_in_the_text_stays_text(tmp_path):
    tokenizer = trained("bytes")
    (tmp_path / "text").write_text("A <|end|> train")
    assert tokenizer.eos_token_id in tokenizer.encode("A <|end|> train")
    assert tokenizer.eos_token_id not in read(tmp_path / "text", tokenizer)


def test_no_more_of_an_endless_line_is_read_than_the_limit_needs(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    sent = []

    def feed():
        with pytest.raises(BrokenPipeError), (tmp_path / "pipe").open("wb", buffering=0) as pipe:  # noqa: PT012
            while sum(sent) < 10**7:
                sent.append(pipe.write(b"0123456789" * 1000))

    writer = threading.Thread(target=feed, daemon=True)
    writer.start()
    assert len(read(tmp_path / "pipe", trained("bytes"), 100)) == 100
    writer.join()
    assert sum(sent) < 10**6


def assert_refused(cli, message, *arguments):
    status, out, err = cli("compare", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"[/w5]", "gives too few tokens"),
        ("Stück".encode("cp1252"), "in another encoding, since it holds the bytes fc"),
        (b"PK\x03\x04\x14\x00\x06\x00", "is binary"),
        (bytes(64), "is binary"),
        ("[/w5] [/w6]".encode("utf-16")[:-1], "in another encoding"),
    ],
)
def test_a_file_that_is_no_text_is_refused(cli, pair, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    assert_refused(cli, message, *pair[0][:2], tmp_path / "text")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokenizer: tokenizer.add_tokens(["new"]), "'new' is missing in the first and token 64 in"),
        (add_bos, "a text starts with the tokens [] and [1]"),
        (
            lambda tokenizer: setattr(tokenizer, "normalizer", tokenizers.normalizers.Replace("1", "2")),
            "they split",
        ),
    ],
)
def test_different_tokenizers_are_refused(cli, pair, tmp_path, change, message):
    first, second, file = pair[0]
    other = retokenized(second, tmp_path, change)
    assert_refused(cli, f"{first} and {other} have different tokenizers: {message}", first, other, file)


def test_other_mistakes_are_refused_before_a_model_loads(cli, pair, tmp_path):
    first, second, file = pair[0]
    small = edited(second, tmp_path / "small", {"vocab_size": 32, "max_position_embeddings": 16})
    assert_refused(cli, "a vocab_size of 64, and", first, small, file)
    assert_refused(cli, "gives token 63; expected less than its vocab_size of 32", small, small, file)
    short = edited(second, tmp_path / "short", {"max_position_embeddings": 16})
    assert_refused(cli, "to the models' context of 16", first, short, file, "--window", 17)
    (short / "model.safetensors").unlink()
    assert_refused(cli, "model.safetensors", first, short, file)
    assert_refused(cli, "does not exist", first, second, tmp_path / "absent")
    assert_refused(cli, "which is TEXT_FILE", first, second, file, "--json", file)
    assert_refused(cli, "a folder that exists", first, second, file, "--json", tmp_path / "absent" / "out")


def test_a_model_that_gives_nan_is_named(cli, pair, tmp_path):
    first, second, file = pair[0]
    broken = edited(second, tmp_path, tensors=lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    status, out, err = cli("compare", first, broken, file, "-n", 4)
    assert (status, out) == (2, "")
    assert f"error: {broken} gives logits that are NaN" in err


@pytest.mark.parametrize(
    ("family", "format", "tensor", "worst"),
    [
        ("olmoe", "fp8", "mlp.experts.4.up_proj.weight", "mlp.experts.4.up_proj"),
        ("gpt_oss", "mxfp4", "mlp.experts.down_proj", "mlp.experts.down_proj[4]"),
    ],
)
def test_quantize_reports_its_error_and_a_command_that_runs(
    cli, saved, pair, tmp_path, family, format, tensor, worst
):
    def spoil(tensors):
        """Nearly every value falls midway between two codes."""
        matrix = tensors[f"model.layers.1.{tensor}"]
        matrix = matrix[4] if matrix.dim() == 3 else matrix
        largest, midway = (448, 272) if format == "fp8" else (6, 2.5)
        matrix.fill_(midway / 2**10)[0 :: 128 if format == "fp8" else 32] = largest / 2**10

    source = with_tokenizer(edited(saved(family)[0], tmp_path / "my model", tensors=spoil))
    status, out, _ = cli("quantize", source, tmp_path / "out", "--format", format)
    before, after = (
        [turnout.load_layer(folder, layer).experts for layer in range(2)]
        for folder in (source, tmp_path / "out")
    )
    every_value = (
        torch.cat([weight.dequantize().flatten() for each in layers for weight in (each.gate_up, each.down)])
        for layers in (after, before)
    )
    spoilt = (
        layers[1].gate_up.dequantize()[4, 128:] if family == "olmoe" else layers[1].down.dequantize()[4]
        for layers in (after, before)
    )
    assert status == 0
    assert (
        f"error is {relative_error(*every_value):.2%} overall, "
        f"and {relative_error(*spoilt):.2%} at worst, in model.layers.1.{worst}.\n"
    ) in out
    _, *command, placeholder = shlex.split(out.partition("run: ")[2])
    assert placeholder == "TEXT_FILE"
    assert "Top-1 agreement" in cli(*command, pair[0][2], "-n", 8)[1]
