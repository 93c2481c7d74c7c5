"""State dicts, copies and shared memory: a layer or model that takes another's state computes as it does."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

import turnout
from models.support import DEVICES, IDS, LAYER, assert_close, block_of, edited, load_stock, run, stock_case
from models.test_attention import assert_matches_stock
from models.test_generation import OPTIONS, assert_same_logits

LAYERS = {
    "openai-mxfp4": {},
    "deepseek-v32-fp8-e8m0": {},
    "compressed-fp8-tensor": {"input_precision": "fp8"},
    "compressed-int4-dense-shared": {},
    "compressed-nvfp4": {},
    "qwen2_moe": {},
    "mixtral": {"expert_map": [5, 4, 3, 2, 1, 0]},
}
MODELS = ["gpt_oss", "qwen2_moe", "glm_moe_dsa"]


def scrambled(source, folder):
    """The checkpoint with other values in every tensor."""

    def scramble(tensors):
        for name, tensor in tensors.items():
            if tensor.numel() == 1:
                tensors[name] = (tensor.float() * 2).to(tensor.dtype)
            elif not name.endswith("weight_shape"):
                bits = tensor.flatten().view(torch.uint8).roll(tensor.itemsize)
                tensors[name] = bits.view(tensor.dtype).view(tensor.shape)

    return edited(source, folder, tensors=scramble)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state, folder):
    safetensors.torch.save_file(state, folder / "state.safetensors")
    return safetensors.torch.load_file(folder / "state.safetensors")


def addresses(module):
    return {key: tensor.data_ptr() for key, tensor in module.state_dict().items()}


def assert_refused(module, state, words, **options):
    """With nothing written."""
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=words):
        module.load_state_dict(state, **options)
    for key, tensor in module.state_dict().items():
        assert torch.equal(tensor.view(torch.uint8), before[key].view(torch.uint8)), key


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_every_tensor(saved, quantized, tmp_path, name, device):
    folder, stock = quantized(name) if "-" in name else saved(name)
    options, other = LAYERS[name], scrambled(folder, tmp_path / "other")
    others_options = options | ({"expert_map": [1, 2, 3, 4, 5, 0]} if "expert_map" in options else {})
    source = turnout.load_layer(folder, LAYER, device=device, **options)
    x, expected = stock_case(block_of(stock))
    if "input_precision" not in options:
        assert_close(run(source, x), expected)

    state = source.state_dict()
    for given, assign in (
        (through_torch(state), False),
        (through_safetensors(state, tmp_path), False),
        (state, True),
    ):
        layer = turnout.load_layer(other, LAYER, device=device, **others_options)
        before = addresses(layer)
        assert not torch.equal(run(layer, x), run(source, x))
        layer.load_state_dict(given, assign=assign)
        assert torch.equal(run(layer, x), run(source, x))
        assert addresses(layer) == (addresses(source) if assign else before)

    # Whatever an Experts comes to hold must be in the state.
    held = set()
    source.experts._map(lambda tensor: held.add(tensor.data_ptr()) or tensor)
    assert held <= set(addresses(source).values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("assign", [False, True])
def test_layers_on_meta_are_filled(saved, assign, device):
    folder, stock = saved("deepseek_v3", attentive=True)
    x, expected = stock_case(block_of(stock))
    filled = []
    for load in (turnout.load_layer, turnout.load_attention):
        state, layer = load(folder, LAYER, device=device).state_dict(), load(folder, LAYER, device="meta")
        with pytest.raises(RuntimeError, match="on meta; expected assign=True"):
            layer.load_state_dict(state)
        (layer if assign else layer.to_empty(device=device)).load_state_dict(state, assign=assign)
        filled.append(layer)
    assert_close(run(filled[0], x), expected)
    assert_matches_stock(filled[1], stock)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("assign", [False, True])
def test_attention_takes_every_tensor(saved, tmp_path, assign, device):
    folder, stock = saved(
        "deepseek_v32", attentive=True, attention_bias=True, index_topk=16, index_n_heads=32
    )
    with torch.inference_mode():
        layer = turnout.load_attention(scrambled(folder, tmp_path), LAYER, device=device)
    scale = {f"model.layers.{LAYER}.self_attn.k_scale": torch.tensor(0.3)}
    scaled = edited(folder, tmp_path / "scaled", tensors=lambda tensors: tensors.update(scale))
    layer.load_state_dict(turnout.load_attention(scaled, LAYER, device=device).state_dict(), assign=assign)
    assert_matches_stock(layer, stock)
    assert layer.half().new_cache(1, 1, "fp8").scale.item() == torch.tensor(0.3).item()


def test_part_of_a_state_loads_unless_strict(saved, tmp_path):
    folder, stock = saved("qwen2_moe")
    state = turnout.load_layer(folder, LAYER).state_dict()
    layer = turnout.load_layer(scrambled(folder, tmp_path), LAYER)
    gate = {"shared_gate": state.pop("shared_gate")}
    assert_refused(layer, state, "Missing key.*shared_gate")
    assert_refused(layer, state | gate | {"step": torch.ones(1)}, "Unexpected key.*step")
    assert layer.load_state_dict(state | {"step": torch.ones(1)}, strict=False) == (["shared_gate"], ["step"])
    layer.load_state_dict(gate, strict=False, assign=True)
    x, expected = stock_case(block_of(stock))
    assert_close(run(layer, x), expected)


@pytest.mark.parametrize("strict", [True, False])
def test_a_layer_refuses_what_is_not_its_own(saved, quantized, strict):
    folder, stock = quantized("deepseek-v3-fp8")
    layer, state = turnout.load_layer(folder, LAYER), turnout.load_layer(folder, LAYER).state_dict()
    state = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    values = "experts.down.fp8_128x128.values"
    for given, words in [
        (turnout.load_layer(quantized("compressed-mxfp4")[0], LAYER).state_dict(), "mxfp4.*expected.*fp8"),
        (turnout.load_layer(folder, LAYER, ep=(0, 2)).state_dict(), "ep0of2"),
        (block_of(stock).state_dict(), "experts.gate_up_proj"),
        (state | {values: state[values][1:]}, r"shape \[8, 128, 384\]; expected \[9, 128, 384\]"),
        (state | {values: state[values].bfloat16()}, "as torch.bfloat16; expected torch.float8_e4m3fn"),
        (state | {values: state[values].to("meta")}, "on meta"),
        (state | {values: None}, "of type NoneType"),
    ]:
        assert_refused(layer, given, words, strict=strict)
    assert_refused(layer, state | {values: state[values].to("meta")}, "on cpu and meta", assign=True)

    latent = saved("deepseek_v3")[0]
    for load in (turnout.load_layer, turnout.load_attention):
        first, second = (load(latent, LAYER, tp=(rank, 2)) for rank in range(2))
        assert_refused(first, second.state_dict(), "tp1of2.*expected keys such as tp0of2", strict=strict)


@pytest.mark.gpu
def test_a_captured_graph_follows_a_load(quantized, tmp_path):
    folder, stock = quantized("openai-mxfp4")
    layer = turnout.load_layer(scrambled(folder, tmp_path), LAYER, device="cuda")
    x, expected = stock_case(block_of(stock))
    x, out = x.cuda(), layer(x.cuda())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer(x, out=out)
    layer.cuda().half().load_state_dict(turnout.load_layer(folder, LAYER).state_dict())
    graph.replay()
    assert_close(out.cpu(), expected)


@pytest.fixture
def pair(saved, tmp_path, family):
    """pair(device) -> (a model, one with other weights, the first's stock twin in fp32)."""
    folder, _ = saved(family, attentive=True, **OPTIONS.get(family, {}))
    folders = folder, scrambled(folder, tmp_path / "other")
    with torch.no_grad():
        yield lambda device="cpu": (
            *(turnout.from_pretrained(each, device=device) for each in folders),
            load_stock(folder, torch.float32),
        )


def logits(model, **options):
    return model(IDS.to(model.device), **options).logits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", MODELS)
def test_a_model_takes_every_tensor(pair, tmp_path, device):
    source, other, exact = pair(device)
    state = source.state_dict()
    assert sum(map(torch.numel, state.values())) == sum(map(torch.numel, exact.state_dict().values()))
    for assign in (False, True):
        model = copy.deepcopy(other)
        model.load_state_dict(state if assign else through_safetensors(state, tmp_path), assign=assign)
        assert torch.equal(logits(model), logits(source))
        assert_same_logits(logits(model), logits(exact))
    assert addresses(model) == addresses(source)

    empty = other.to("meta")
    empty.model.rotary_emb = source.model.rotary_emb
    empty.load_state_dict(state, assign=True)
    assert torch.equal(logits(empty), logits(source))


@pytest.mark.parametrize("family", ["gpt_oss"])
def test_a_model_refuses_what_is_not_its_own(pair, saved, quantized):
    source, model, exact = pair()
    state = source.state_dict()
    for given, words in [
        (exact.state_dict(), r"model\.layers\.0\.mlp\.experts\.gate_up_proj"),
        (state | {"lm_head.weight": state["lm_head.weight"][1:]}, "lm_head.weight of shape"),
        (
            {
                key.replace("1.mlp.layer.experts.down.dense", "1.mlp.layer.experts.down.mxfp4"): each
                for key, each in state.items()
            },
            "mxfp4",
        ),
    ]:
        assert_refused(model, given, words, strict=False)
        nested = {f"0.{key}": tensor for key, tensor in given.items()}
        assert_refused(torch.nn.Sequential(model), nested, words)
    assert_refused(model, {key: each for key, each in state.items() if "expert" not in key}, "Missing key")


@pytest.mark.parametrize("family", MODELS)
def test_copies_and_shared_memory_keep_a_model_whole(pair):
    model, other, exact = pair()
    expected = logits(model)
    assert_same_logits(expected, logits(exact))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.share_memory()):
        assert torch.equal(logits(twin), expected)
        tensors = twin.state_dict().values()
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
        assert sum(storages.values()) == sum(each.nbytes for each in tensors)
        assert all(each.is_shared() == (twin is model) for each in tensors)
        twin.load_state_dict(other.state_dict())
        assert torch.equal(logits(twin), logits(other))


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_parameter_may_be_edited_or_replaced(pair, compiled):
    model, _, exact = pair()
    forward = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    logits(forward)
    theirs = {name.replace(".gate.", ".router."): each for name, each in exact.named_parameters()}
    ours = {name: each for name, each in model.named_parameters() if "self_attn" in name or "router" in name}
    data = {name: each.roll(1, 0) for name, each in ours.items()}
    for name, parameter in ours.items():
        parameter.data, theirs[name].data = data[name], data[name].float()
    assert_same_logits(logits(forward), logits(exact))
    for name, tensor in data.items():
        theirs[name].copy_(tensor.copy_(tensor.roll(1, 0)))
    assert_same_logits(logits(forward), logits(exact))
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["qwen2_moe"])
def test_a_cast_model_still_records_its_routers(pair):
    model, _, exact = pair()
    torch.nn.Sequential(model).half()
    ours, theirs = (each(IDS, output_router_logits=True) for each in (model, exact))
    assert ours.router_logits[0].dtype == torch.float16
    assert_same_logits(ours.router_logits[0], theirs.router_logits[0])
    assert_same_logits(ours.logits, theirs.logits)
