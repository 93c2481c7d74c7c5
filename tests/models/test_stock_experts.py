"""`experts_implementation="turnout"` on stock models, against their own loop over the experts."""

import copy
import gc
import pickle
import types
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import gelu, silu
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.integrations.moe import use_experts_implementation

import turnout
from models.support import DEVICES, IDS, assert_close, assert_same_model, make_model, relative_error
from turnout.integrations.transformers import experts

E, H, I = 4, 128, 160  # noqa: E741


@use_experts_implementation
class Custom(torch.nn.Module):
    """With any gate, and with anything after the down projection in its own loop."""

    def __init__(self, config, gate, after=None):
        super().__init__()
        self.num_experts, self.gate, self.after = E, gate, after
        generator = torch.Generator().manual_seed(0)
        self.gate_up_proj = torch.nn.Parameter(torch.randn(E, 2 * I, H, generator=generator).bfloat16())
        self.down_proj = torch.nn.Parameter(torch.randn(E, H, I, generator=generator).bfloat16() / 16)

    def _apply_gate(self, gate_up):
        return self.gate(*gate_up.chunk(2, -1))

    def forward(self, x, ids, gates):
        inner = self._apply_gate(torch.einsum("tknh,th->tkn", self.gate_up_proj[ids], x))
        out = torch.einsum("tkhi,tki,tk->th", self.down_proj[ids], inner, gates.to(x.dtype))
        return out if self.after is None else self.after(out)


def swiglu(g, u):
    return silu(g) * u


def custom(gate=swiglu, after=None):
    return Custom(types.SimpleNamespace(_experts_implementation="turnout"), gate, after).eval()


def case(device="cpu", tokens=7):
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, H, generator=generator).bfloat16()
    ids = torch.rand(tokens, E, generator=generator).argsort()[:, :2]
    return x.to(device), ids.to(device), torch.rand(tokens, 2, generator=generator).to(device)


@torch.no_grad()
def exact(module, x, ids, gates):
    twin = copy.deepcopy(module).to("cpu", torch.float64)
    return type(module).forward.__wrapped__(twin, x.cpu().double(), ids.cpu(), gates.cpu().double())


@pytest.fixture
def kernel():
    """The calls of `moe` that returned."""
    calls = []

    def counted(*arguments):
        result = turnout.moe(*arguments)
        calls.append(arguments[1].activation)
        return result

    with mock.patch.object(experts, "moe", counted):
        yield calls


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "turnout"]


def capped(value, cap):
    return cap * torch.tanh(value / cap)


MATCHED = {
    "silu": swiglu,
    "silu, limit 1000": lambda g, u: silu(g.clamp(max=1000)) * u.clamp(-1000, 1000),
    "silu, limit 0.3": lambda g, u: silu(g.clamp(max=0.3)) * u.clamp(-0.3, 0.3),
    "gelu": lambda g, u: (gelu(g.float()) * u.float()).to(g.dtype),
    "gelu_tanh, limit 5": lambda g, u: gelu(g.clamp(max=5), approximate="tanh") * u.clamp(-5, 5),
    "relu2": lambda g, u: g.relu() ** 2 * u,
    "swiglu_step, limit 9.5": lambda g, u: silu(g).clamp(max=9.5) * u.clamp(-9.5, 9.5),
    "situ, limit 30, alpha 2.5": lambda g, u: capped(g, 2.5) * g.sigmoid() * capped(u, 30),
    "swiglu_oai, limit inf, alpha 1": lambda g, u: silu(g) * (u + 1),
    "swiglu_oai, limit 3, alpha 1.25": lambda g, u: silu(1.25 * g.clamp(max=3)) / 1.25 * (u.clamp(-3, 3) + 1),
}
UNMATCHED = {
    "up first": lambda g, u: silu(u) * g,
    "only the gate clamped": lambda g, u: silu(g.clamp(max=7)) * u,
    "only up clamped": lambda g, u: silu(g) * u.clamp(-7, 7),
    "two limits": lambda g, u: silu(g.clamp(max=7)) * u.clamp(-8, 8),
    "up clamped above only": lambda g, u: silu(g.clamp(max=7)) * u.clamp(max=7),
    "gate clamped below too": lambda g, u: silu(g.clamp(-7, 7)) * u.clamp(-7, 7),
    "a far clamp on the product": lambda g, u: swiglu(g, u).clamp(-6e4, 6e4),
    "a wide soft cap": lambda g, u: capped(silu(g), 3000) * u,
    "another offset": lambda g, u: silu(g) * (u + 0.5),
    "a slope with no offset": lambda g, u: g * (1.702 * g).sigmoid() * u,
    "a gain": lambda g, u: 1.001 * swiglu(g, u),
    "a norm": lambda g, u: torch.nn.functional.rms_norm(swiglu(g, u), g.shape[-1:]),
    "needs its real width": lambda g, u: swiglu(g, u).view(-1, I // 2, 2).flatten(1),
    "in eights": lambda *both: swiglu(*torch.cat(both, -1).unflatten(-1, (-1, 2, 8)).unbind(-2)).flatten(-2),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("found", MATCHED)
@torch.no_grad()
def test_the_probe_finds_the_activation(found, device, kernel, caplog):
    module = custom(MATCHED[found]).to(device)
    assert_close(module(*case(device)).cpu(), exact(module, *case()))
    assert (str(experts.form_of(module)), len(kernel), lines(caplog)) == (found, 1, [])


@pytest.mark.parametrize("gate", UNMATCHED)
@torch.no_grad()
def test_another_gate_stays_with_transformers(gate, kernel, caplog):
    module = custom(UNMATCHED[gate])
    results = [module(*case()) for _ in range(2)]
    module.config._experts_implementation = "grouped_mm"
    assert torch.equal(results[1], module(*case()))
    assert not kernel
    (line,) = lines(caplog)
    assert line.startswith("transformers runs Custom, not Turnout, since ")


@torch.no_grad()
def test_the_whole_forward_pass_must_agree(kernel, caplog):
    custom(after=torch.tanh)(*case())
    assert not kernel
    assert "its whole forward pass computes something else" in lines(caplog)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_takes_it_at_load_or_later(saved, device, kernel, caplog):
    folder, stock = saved("gpt_oss")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="turnout")
    later = copy.deepcopy(stock)
    later.set_experts_implementation("turnout")
    for model in (loaded, later, pickle.loads(pickle.dumps(later))):
        assert_same_model(model.to(device), stock)
    later.set_experts_implementation("eager")
    assert_same_model(later, stock)
    assert (kernel, lines(caplog)) == (["swiglu_oai"] * 6, [])


@torch.no_grad()
def test_one_line_for_a_model_and_only_that_layer_stays(kernel, caplog):
    stock = make_model("mixtral", num_hidden_layers=3)
    for layer in stock.model.layers[:2]:
        layer.mlp.experts.act_fn = torch.nn.Tanh()
    model = copy.deepcopy(stock)
    model.set_experts_implementation("turnout")
    assert_same_model(model, stock)
    assert (len(kernel), len(lines(caplog))) == (1, 1)
    model.float()(IDS)
    assert len(kernel) == 1
    assert "x has dtype float32" in lines(caplog)[1]
    assert len(lines(caplog)) == 2


def _replace_parameter(module):
    module.down_proj = torch.nn.Parameter(module.down_proj.roll(1, 0))


def _replace_data(module):
    module.gate_up_proj.data = module.gate_up_proj.roll(1, 0).mT.contiguous().mT


def _prune(module):
    module.load_state_dict({name: each.flip(0) for name, each in module.state_dict().items()}, assign=True)


CHANGES = {
    "replaced": _replace_parameter,
    "data": _replace_data,
    "assigned": _prune,
    "in place": lambda module: module.down_proj.data.neg_(),
    "shared": lambda module: module.share_memory().down_proj.neg_(),
    "gate": lambda module: setattr(module, "gate", MATCHED["swiglu_step, limit 9.5"]),
}


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_each_call_follows_the_module(compiled, kernel):
    module = custom()
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    before = run(*case())
    for name, change in CHANGES.items():
        change(module)
        after = run(*case())
        assert_close(after, exact(module, *case()))
        assert relative_error(after, before) > 0.3, name
        before = after
    assert len(kernel) == 1 + len(CHANGES)


@torch.no_grad()
def test_casts_and_nothing_kept(kernel):
    module = custom()
    module.forward = module.forward  # As accelerate's hooks do.
    x, ids, gates = case()
    module(x, ids, gates)
    old = weakref.ref(module.down_proj.untyped_storage())
    x = x.half()
    assert_close(module.half()(x, ids, gates), exact(module, x, ids, gates), torch.float16)
    assert (old(), len(kernel)) == (None, 2)
    gone = weakref.ref(module)
    del module
    gc.collect()
    assert gone() is None


@torch.no_grad()
def test_weights_that_accelerate_offloads(saved, kernel):
    accelerate = pytest.importorskip("accelerate")
    stock = saved("qwen3_moe")[1]
    model = accelerate.cpu_offload(copy.deepcopy(stock), torch.device("cpu"))
    model.set_experts_implementation("turnout")
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 0.02
    assert model.model.layers[1].mlp.experts.down_proj.is_meta
    assert len(kernel) == 1


@torch.no_grad()
def test_the_ranks_of_expert_parallelism_sum_to_the_layer(kernel):
    """transformers gives a slot that is held elsewhere the local count as its id."""
    module, (x, ids, gates) = custom(), case()
    total = 0
    for first in (0, 2):
        rank = copy.deepcopy(module)
        rank.num_experts, rank._is_expert_parallel = 2, True
        for parameter in rank.parameters():
            parameter.data = parameter[first : first + 2]
        is_here = (ids >= first) & (ids < first + 2)
        total += rank(x, (ids - first).where(is_here, 2), gates.where(is_here, torch.nan)).double()
    assert_close(total, exact(module, x, ids, gates), narrowest=32)
    assert len(kernel) == 2


@pytest.mark.parametrize("training", [False, True])
def test_gradients_are_those_of_transformers(training, kernel, caplog):
    # Every expert is chosen, so that no near tie can decide.
    stock = make_model("gpt_oss", num_experts_per_tok=6).train(training)
    model = copy.deepcopy(stock)
    model.set_experts_implementation("turnout")
    stock.float()
    for each in (stock, model):
        each(IDS, labels=IDS).loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if ".mlp." in name or "embed" in name:
            assert relative_error(ours.grad, theirs.grad) < 0.15, name
    assert (len(kernel), len(lines(caplog))) == ((0, 1) if training else (2, 0))


@torch.no_grad()
def test_an_adapter_on_the_experts_is_applied(saved, kernel, caplog):
    peft = pytest.importorskip("peft")
    base = saved("qwen3_moe")[1]
    config = peft.LoraConfig(
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()
    stock = copy.deepcopy(adapted).merge_and_unload()
    assert relative_error(stock(IDS).logits, base(IDS).logits) > 0.1
    adapted.set_experts_implementation("turnout")
    assert_same_model(adapted, stock)
    with adapted.disable_adapter():
        assert_same_model(adapted, base)
    assert_same_model(adapted.merge_and_unload(), stock)
    assert (len(kernel), lines(caplog)) == (3, [])


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_compiled_layers_keep_their_own_activations(device, kernel, caplog):
    """None has run before it is traced, and they are of one class, so they may share a graph."""
    torch.compiler.reset()
    run = torch.compile(lambda module, *inputs: module(*inputs), fullgraph=True, backend="aot_eager")
    for gate in (swiglu, MATCHED["silu, limit 0.3"], UNMATCHED["up first"]):
        module = custom(gate).to(device)
        assert relative_error(run(module, *case(device)), exact(module, *case())) < 0.01
    assert (len(kernel), len(lines(caplog))) == (2, 1)


def test_a_compiled_model_has_one_graph(saved, kernel, caplog):
    stock = saved("qwen3_moe")[1]
    model = copy.deepcopy(stock)
    model.set_experts_implementation("turnout")
    assert_same_model(torch.compile(model, fullgraph=True, backend="eager"), stock)
    assert (len(kernel), lines(caplog)) == (1, [])


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_compiled_gradients_are_those_of_transformers(caplog):
    torch.compiler.reset()
    module, twin = custom(), custom().double()
    x, ids, gates = case()
    torch.compile(module, fullgraph=True, backend="eager")(x, ids, gates).square().sum().backward()
    Custom.forward.__wrapped__(twin, x.double(), ids, gates).square().sum().backward()
    assert relative_error(module.down_proj.grad, twin.down_proj.grad) < 0.02
    assert "gradients" in lines(caplog)[0]


@pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*:DeprecationWarning"
)
@pytest.mark.parametrize("tracer", ["jit", "make_fx", "export"])
@torch.no_grad()
def test_a_traced_module_follows_its_inputs(tracer, kernel):
    module, (x, ids, gates) = custom(), case()
    traced = {
        "jit": lambda: torch.jit.trace(module, case(), check_trace=False),
        "make_fx": lambda: make_fx(module)(*case()),
        "export": lambda: torch.export.export(module, case()).module(),
    }[tracer]()
    assert relative_error(traced(-x, ids.flip(0), gates), exact(module, -x, ids.flip(0), gates)) < 0.01
    assert len(kernel) == (tracer == "export")


def _tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "dual": _tangent,
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "vmap": lambda function, x: torch.vmap(function)(torch.stack((x, -x))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_gets_what_transformers_gives(transform, kernel, monkeypatch):
    # PyTorch's grouped GEMM has no rules for most of these.
    functions = experts.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setattr(experts, "_stock", lambda _: functions["batched_mm"])
    module, twin, (x, ids, gates) = custom().requires_grad_(False), custom().double(), case()
    expected = transform(lambda x: Custom.forward.__wrapped__(twin, x, ids, gates), x.double())
    assert relative_error(transform(lambda x: module(x, ids, gates), x), expected.detach()) < 0.02
    assert not kernel


@torch.no_grad()
def test_a_call_on_fake_tensors_does_not_decide_later_ones(kernel):
    module, inputs = custom(), case()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert module(*map(mode.from_tensor, inputs)).shape == inputs[0].shape
    assert_close(module(*inputs), exact(module, *inputs))
    assert len(kernel) == 1


@pytest.mark.parametrize("block", [(64, 128), None], ids=["blocks", "tensors"])
@torch.no_grad()
def test_transformers_fp8_experts_run_in_place(saved, block, kernel):
    stock = copy.deepcopy(saved("qwen3_moe")[1])
    model = copy.deepcopy(stock)
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    replace_with_fp8_linear(model, linears, transformers.FineGrainedFP8Config(weight_block_size=block))
    ours, dense = (each.model.layers[1].mlp.experts for each in (model, stock))
    ours.to_empty(device="cpu")
    for name, weight in dense.named_parameters():
        scales = getattr(ours, f"{name}_scale_inv").uniform_(0.002, 0.01)
        spread = torch.kron(
            scales, torch.ones(1, *(a // b for a, b in zip(weight.shape[1:], scales.shape[1:], strict=True)))
        )
        getattr(ours, name).copy_(weight / spread)
        weight.data = getattr(ours, name).float() * spread
    model.set_experts_implementation("turnout")
    assert_close(ours(*case()), exact(dense, *case()))
    assert len(kernel) == 1
