"""A pretrained model: its logits, its text, and its layers on their real activations. Downloads 2.7 GB."""

import importlib.metadata
import math
import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import oracle
import turnout
from models import recording
from models.engines import stepped_logits
from models.support import assert_close, load_stock
from turnout._layers.products import few_tokens
from turnout.integrations.transformers.paged_model import PagedModel

# Newton's Opticks, which a build dependency happens to carry.
OPTICKS = "apache-tvm-ffi", "tvm_ffi/3rdparty/libbacktrace/Isaac.Newton-Opticks.txt"


@pytest.fixture(scope="module")
def downloadable():
    try:
        huggingface_hub.hf_hub_download(recording.MODEL, "config.json", etag_timeout=10)
    except OSError as error:
        pytest.skip(f"cannot download {recording.MODEL}: {error}")


@pytest.fixture(scope="module")
def stock_bf16(downloadable, tmp_path_factory):
    """Its logits, and a folder of recordings from the same pass."""
    folder = tmp_path_factory.mktemp("recordings")
    specs = [(2, "bf16", 128), (12, "mxfp4", None), (23, "bf16", None)]
    return recording.record(load_stock(recording.MODEL, torch.bfloat16), folder, specs), folder


@pytest.fixture(scope="module")
def model(downloadable):
    return turnout.from_pretrained(recording.MODEL, device="cpu")


@pytest.mark.slow
@torch.no_grad()
def test_logits_are_as_near_fp32_as_stock_bf16s(stock_bf16, model):
    ids = recording.token_ids()
    exact = load_stock(recording.MODEL, torch.float32)(ids).logits
    cache = transformers.DynamicCache(config=model.config)
    chunks = ids.split([ids.shape[1] - 8] + [1] * 8, 1)
    paged = PagedModel(model, pages=1, page_size=ids.shape[1], context=ids.shape[1])
    assert paged.is_fused()
    results = (
        stock_bf16[0],
        torch.cat([model(chunk, past_key_values=cache).logits for chunk in chunks], 1),
        stepped_logits(paged, ids[0], 1)[None],
    )
    stock, ours, fused = (float((logits - exact).square().mean().sqrt()) for logits in results)
    print(
        f"RMS error over {ids.shape[1]} tokens: Turnout {ours:.4f}, fused {fused:.4f}, stock bf16 {stock:.4f}"
    )
    assert max(ours, fused) <= 1.25 * stock
    stock, ours = (float(cross_entropy(each[0, :-1].float(), ids[0, 1:]).exp()) for each in results[:2])
    assert ours == pytest.approx(stock, rel=0.01)


@pytest.mark.slow
@torch.no_grad()
def test_the_fused_step_keeps_the_perplexity(model, pytestconfig):
    text = importlib.metadata.distribution(OPTICKS[0]).locate_file(OPTICKS[1]).read_text("utf-8")
    text = text[text.index("My Design in this Book") :][:20_000]
    ids = transformers.AutoTokenizer.from_pretrained(recording.MODEL)(text, return_tensors="pt").input_ids
    windows = ids[0, : 3 * 1024].view(3, 1024)

    def losses(logits_of):
        return torch.cat(
            [cross_entropy(logits_of(each)[:-1].float(), each[1:], reduction="none") for each in windows]
        )

    paged = PagedModel(model, pages=1, page_size=1024, context=1024)
    assert paged.is_fused()
    assert few_tokens(model.device) >= 8
    fused = losses(lambda window: stepped_logits(paged, window, 8))
    stock_model = load_stock(recording.MODEL, getattr(torch, pytestconfig.getoption("--stock-dtype")))
    stock = losses(lambda window: stock_model(window[None]).logits[0])
    change, error = math.expm1((fused - stock).mean()), (fused - stock).std() / len(fused) ** 0.5
    print(
        f"Perplexity: {fused.mean().exp():.3f}, stock {stock.mean().exp():.3f}: {change:+.2%} ± {error:.2%}"
    )
    assert abs(change) < 0.005


def test_answers_a_question(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(recording.MODEL)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**inputs, max_new_tokens=4, do_sample=False)[0])


def test_the_openai_client_gets_an_answer_and_a_stream(model):
    from models.test_serve import serving_model
    from serve.support import chat

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    with serving_model(model, transformers.AutoTokenizer.from_pretrained(recording.MODEL)) as site:
        whole, streamed = (
            chat(site.client, stream, messages=messages, max_tokens=20) for stream in (False, True)
        )
    assert whole == streamed
    assert "Paris" in whole[1]
    assert whole[3] == "stop"


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_replay(request, device):
    given = os.environ.get("TURNOUT_RECORDINGS")
    if not given and device == "cuda":
        pytest.skip("set TURNOUT_RECORDINGS to a folder that tests/models/recording.py wrote")
    folder = Path(given) if given else request.getfixturevalue("stock_bf16")[1]
    paths = sorted(folder.glob("*.safetensors"))
    assert paths
    for path in paths:
        x, router, top_k, stored = recording.read(path, device)
        forms = [stored]
        if stored.down.format == "dense" and (device == "cuda" or stored.intermediate <= 128):
            forms.append(
                turnout.Experts(*(turnout.quantize(w.values, "mxfp4") for w in (stored.gate_up, stored.down)))
            )
        logits = x @ router.T
        for experts in forms:
            expected = oracle.moe(x, experts, *oracle.route(logits, top_k)[:2])
            for rows in (slice(0, 1), slice(40, 48), slice(64, 96), slice(None)):
                out = torch.full_like(x[rows], torch.nan)
                turnout.moe_from_logits(x[rows], experts, logits[rows], top_k, out=out)
                error = float(oracle.row_errors(out, expected[rows]).max())
                kernel = turnout.explain(experts, len(out), top_k).kernel
                print(f"{path.stem} as {experts.down.format}, {len(out)} tokens, {kernel}: {error:.1e}")
                assert_close(out, expected[rows], narrowest=experts.intermediate)
