"""Whole models through prefill and decode, in each way that transformers runs them."""

import copy
from unittest import mock

import pytest
import torch
import transformers

import turnout
from models.support import CONFIGS, DEVICES, IDS, as_indices, edited, load_stock

SPARSE = {"index_topk": 24, "index_n_heads": 8}
OPTIONS = {
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": {**SPARSE, "num_hidden_layers": 3, "index_topk_pattern": "FSF"},
    "gpt_oss": {"num_attention_heads": 8, "head_dim": 64, "sliding_window": 9},
    "granitemoe": {"attention_multiplier": 0.1},
    "mixtral": {"num_key_value_heads": 1, "sliding_window": 13},
}
# One of each kind of attention and of cache.
KINDS = ["gpt_oss", "granitemoe", "deepseek_v3", "glm_moe_dsa"]
TOKENS = torch.randint(2, 64, (8, 40), generator=torch.Generator().manual_seed(1))
PROMPTS = [TOKENS[row, :length].tolist() for row, length in enumerate((37, 5, 18, 1, 30))]


@pytest.fixture
def load(saved):
    """load(family, device) -> (the model on Turnout, the stock one in fp32 on the CPU)."""

    def both(family, device="cpu", **options):
        folder, _ = saved(family, attentive=True, **OPTIONS.get(family, {}))
        exact = load_stock(folder, torch.float32, attn_implementation="eager")
        return turnout.from_pretrained(folder, device=device, **options), exact

    with torch.no_grad():
        yield both


def token_errors(actual, expected):
    return ((actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()


def assert_same_logits(actual, expected):
    """By four tokens in five: a near tie sends a few to other experts or keys."""
    errors = token_errors(actual, expected)
    assert errors.isfinite().all()
    assert errors.quantile(0.8) < 0.04


def prefill_then_decode(model, tokens, cache=None):
    cache, tokens = cache or transformers.DynamicCache(config=model.config), tokens.to(model.device)
    chunks = tokens.split([20, 16, 1, 1, 1, 1], 1)
    return torch.cat([model(chunk, past_key_values=cache).logits for chunk in chunks], 1).cpu().float()


def batched(model, prompts, persistent_manager=False, **options):
    sizes = {"page_size": 8, "num_blocks": 64, "max_batch_tokens": 24, "max_requests_per_batch": 4}
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes | options),
        persistent_manager=persistent_manager,
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [result.generated_tokens for result in results.values()]


def assert_greedy(exact, prompts, answers, count):
    """Nearly every token is the fp32 model's first choice, or as good as it."""
    shortfalls = []
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == count
        logits = exact(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        shortfalls.append((logits.amax(1) - logits[range(count), answer]) / logits.std(1))
    assert torch.cat(shortfalls).quantile(0.9) < 0.1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_logits_are_as_near_fp32_as_stock_bf16s(saved, family, device):
    """Near ties in routing make most of the RMS error. As in real models, many experts make them many and
    mild; with a few, a dozen tokens would decide the ratio by chance."""
    sizes = CONFIGS[family]
    experts = {key: 64 for key in ("n_routed_experts", "num_local_experts", "num_experts") if key in sizes}
    narrow = {"moe_intermediate_size" if "moe_intermediate_size" in sizes else "intermediate_size": 32}
    options = {**OPTIONS.get(family, {}), **experts, **narrow, "num_experts_per_tok": 16}
    folder, _ = saved(family, attentive=True, **options)
    model = turnout.from_pretrained(folder, device=device)
    tokens = torch.randint(2, 64, (32, 40), generator=torch.Generator().manual_seed(2))
    expected = load_stock(folder, torch.float32)(tokens).logits
    stock = load_stock(folder, torch.bfloat16).to(device)
    stock.set_experts_implementation("grouped_mm")
    ours, theirs = (prefill_then_decode(each, tokens) for each in (model, stock))
    for part in (slice(0, 36), slice(36, None), slice(None)):
        medians = [token_errors(each[:, part], expected[:, part]).median() for each in (ours, theirs)]
        assert medians[0] <= 1.25 * medians[1]
    ratio = (ours - expected).norm() / (theirs - expected).norm()
    print(
        f"{family} on {device}: RMS error {ratio:.2f} of stock bf16's, median {medians[0] / medians[1]:.2f}"
    )
    assert ratio <= 1.25


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", KINDS)
def test_a_padded_batch_generates_what_each_prompt_does_alone(load, family, cache, device):
    model, exact = load(family, device)
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, PROMPTS)), True, padding_side="left").to(
        device
    )
    result = model.generate(
        ids,
        attention_mask=ids != 0,
        max_new_tokens=6,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    answers = result.sequences[:, -6:].tolist()
    alone = [exact(torch.tensor([a + b])).logits[0, -7:-1] for a, b in zip(PROMPTS, answers, strict=True)]
    assert_same_logits(torch.stack(result.logits, 1), torch.stack(alone))


@pytest.mark.parametrize("family", ["gpt_oss", "glm_moe_dsa"])
def test_masks_of_any_pattern(load, family):
    model, exact = load(family)
    tokens = TOKENS[:2]
    holes = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(3)) > 0.3
    holes[:, 0] = True
    assert_same_logits(*(each(tokens, attention_mask=holes).logits[holes] for each in (model, exact)))

    visible = torch.ones(2, 1, 40, 40, dtype=torch.bool).tril().triu(-4) | (torch.arange(40) == 0)
    additive = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)
    # A stock model with an indexer takes no such mask in later releases, so its indexers choose those keys.
    indexers = [module for name, module in exact.named_modules() if name.endswith("indexer")]
    for indexer in indexers:
        indexer.register_forward_hook(lambda *_: as_indices(visible[:, 0], 24))
    expected = exact(tokens, None if indexers else additive).logits
    for mask in (visible, additive):
        assert_same_logits(model(tokens, attention_mask=mask).logits, expected)
    with pytest.raises(ValueError, match="adds a bias"):
        model(tokens, attention_mask=additive + 1)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "glm_moe_dsa"])
def test_sequences_packed_in_one_row_stay_apart(load, family):
    model, exact = load(family)
    positions = torch.arange(20).repeat(2)[None]
    packed = model(TOKENS[:1], position_ids=positions, use_cache=False).logits
    assert_same_logits(packed.view(2, 20, -1), exact(TOKENS[0].view(2, 20)).logits)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
def test_the_cache_holds_the_latent_and_follows_beams_and_crops(load, family):
    model, exact = load(family)
    cache = model(TOKENS[:, :36]).past_key_values
    assert cache.layers[0].keys.shape == (8, 1, 36, 32 + 32)
    assert cache.layers[0].values.shape == (8, 1, 36, 64 if family == "glm_moe_dsa" else 0)
    order = torch.tensor([2, 0, 0, 7, 1, 5, 3, 4])
    cache.reorder_cache(order)
    cache.crop(-6)
    actual = model(TOKENS[order, 30:], past_key_values=cache).logits
    assert_same_logits(actual, exact(TOKENS[order]).logits[:, 30:])


@pytest.mark.parametrize(
    ("family", "device", "options"),
    [
        ("gpt_oss", "cpu", {}),
        ("mixtral", "cpu", {"num_blocks": None, "max_memory_percent": 0.002}),
        ("granitemoe", "cpu", {"default_compile_level": 1}),
        ("deepseek_v3", "cpu", {}),
        # This pads each step, as CUDA graphs do.
        ("glm_moe_dsa", "cpu", {"default_compile_level": 1}),
        *(pytest.param(family, "cuda", {}, marks=pytest.mark.gpu) for family in (*KINDS, "mixtral")),
        pytest.param(
            "olmoe", "cuda", {"num_blocks": None, "max_memory_percent": 0.002}, marks=pytest.mark.gpu
        ),
    ],
)
def test_continuous_batching(load, monkeypatch, family, device, options):
    """Prompts come in chunks and share pages. On a GPU each step is a CUDA graph."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model, exact = load(family, device)
    prompts = [*PROMPTS, PROMPTS[0][:33], PROMPTS[0]]
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=AssertionError):
        assert_greedy(exact, prompts, batched(model, prompts, **options), 8)
    assert_same_logits(model(IDS.to(device)).logits, exact(IDS).logits)


def test_a_manager_runs_beside_plain_calls_and_may_outlive_its_own(load):
    model, exact = load("gpt_oss")
    keys = list(model.state_dict())
    batched(model, PROMPTS[:1], persistent_manager=True)
    manager = model.init_continuous_batching()
    assert manager is model.init_continuous_batching()
    manager.start()
    manager.add_request(PROMPTS[0], max_new_tokens=8)
    assert_same_logits(model(IDS).logits, exact(IDS).logits)
    assert_greedy(exact, PROMPTS[:1], [manager.get_result(timeout=60).generated_tokens], 8)
    manager.stop(keep_for_next_session=True)
    model.destroy_cached_continuous_batching_manager()
    assert model.init_continuous_batching() is not manager
    assert list(model.state_dict()) == keys


def test_batching_follows_a_change_of_attention(load):
    model, exact = load("gpt_oss")
    model.set_attn_implementation("eager")
    assert_greedy(exact, PROMPTS, batched(model, PROMPTS, auto_switch_to_flash=False), 8)


def test_batching_refuses_a_hook_inside_latent_attention(load):
    model, _ = load("deepseek_v3")
    model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="cannot batch requests continuously"):
        model.generate_batch(PROMPTS)


@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("glm_moe_dsa", marks=pytest.mark.slow)])
def test_compiles_without_graph_breaks(load, family):
    model, exact = load(family)
    cache = transformers.StaticCache(model.config, max_cache_len=48)
    model(TOKENS[:, :38], past_key_values=cache)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    actual = compiled(TOKENS[:, 38:], past_key_values=cache).logits
    assert_same_logits(actual, exact(TOKENS).logits[:, 38:])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["granitemoe", "glm_moe_dsa"])
def test_generate_compiles_itself_with_a_static_cache(load, family):
    # All models share transformers' wrappers, and so one limit on recompiling.
    torch.compiler.reset()
    model, exact = load(family, "cuda")
    options = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(fullgraph=True)}
    result = model.generate(TOKENS.cuda(), max_new_tokens=6, do_sample=False, **options)
    assert hasattr(model, "_compiled_call")
    assert_greedy(exact, TOKENS.tolist(), result[:, 40:].tolist(), 6)


@pytest.mark.gpu
@pytest.mark.parametrize("family", KINDS)
def test_one_cuda_graph_decodes_every_step(load, family):
    model, exact = load(family, "cuda")
    # transformers' sliding layers count their tokens on the host, which a graph cannot follow.
    cache = transformers.Cache([transformers.StaticLayer(48) for _ in model.model.layers])
    tokens = TOKENS.cuda()
    model(tokens[:, :29], past_key_values=cache)
    step = tokens[:, 29:30].clone()
    model(step, past_key_values=cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(step, past_key_values=cache).logits
    actual = []
    for column in tokens[:, 30:].split(1, 1):
        step.copy_(column)
        graph.replay()
        actual.append(logits.clone())
    assert_same_logits(torch.cat(actual, 1), exact(TOKENS).logits[:, 30:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_moe", "glm_moe_dsa"])
def test_under_autocast(load, family, device):
    model, exact = load(family, device)
    with torch.autocast(device, torch.bfloat16):
        actual = model(TOKENS[:2].to(device)).logits
    assert_same_logits(actual, exact(TOKENS[:2]).logits)


def test_says_once_what_runs_where(load, capsys):
    model, _ = load("glm_moe_dsa")
    model(IDS)
    assert [line for line in capsys.readouterr().err.splitlines() if " runs " in line] == [
        "Turnout runs the MoE of layers 1, 2 (dense experts, on cpu).",
        "PyTorch runs the MLP of layer 0, where there are no experts.",
        "Turnout runs the sparse latent attention of layers 0 to 2.",
    ]


def test_attention_stays_with_transformers_when_asked_or_unsupported(load, saved, tmp_path, capsys):
    model, exact = load("deepseek_v3", attn_implementation="eager")
    assert "every layer, since attn_implementation is 'eager'." in capsys.readouterr().err
    assert model(IDS, output_attentions=True).attentions[0].shape == (2, 2, 24, 24)
    assert_same_logits(model(IDS).logits, exact(IDS).logits)

    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    folder = edited(saved("deepseek_v3", attentive=True)[0], tmp_path, rope)
    model = turnout.from_pretrained(folder, device="cpu")
    assert "rope_parameters.rope_type is 'linear'; expected" in capsys.readouterr().err
    assert_same_logits(model(IDS).logits, load_stock(folder, torch.float32)(IDS).logits)
    with pytest.raises(ValueError, match="rope_type is 'linear'"):
        turnout.from_pretrained(folder, device="cpu", attn_implementation="turnout")


def test_a_copy_runs_by_itself(load):
    model, exact = load("deepseek_v3")
    twin = copy.deepcopy(model)
    model.lm_head.weight.zero_()
    assert_same_logits(twin(IDS).logits, exact(IDS).logits)
    assert_greedy(exact, PROMPTS, batched(twin, PROMPTS), 8)
