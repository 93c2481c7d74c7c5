"""Each operation in float64 PyTorch, on the tensors' own device.

It shares no code with Turnout: it reads only the tensors and options that a Weight or Experts was given, and
decodes them from the formats' specifications.
"""

import functools
import itertools
import math

import torch


def _small_float(code, exponent_bits, mantissa_bits, bias):
    exponent = (code >> mantissa_bits) % 2**exponent_bits
    fraction = code % 2**mantissa_bits / 2**mantissa_bits
    magnitude = (1 + fraction) * 2.0 ** (exponent - bias) if exponent else fraction * 2.0 ** (1 - bias)
    return -magnitude if code >> (exponent_bits + mantissa_bits) else magnitude


E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP8 = {"e4m3": E4M3, "e4m3fnuz": FNUZ}
# Where a dynamic scale puts the largest magnitude.
SCALED_AMAX = {E4M3: 448, FNUZ: 224}
CODES = {
    "e2m1": [_small_float(code, 2, 1, 1) for code in range(16)],
    "e4m3": [math.nan if code % 128 == 127 else _small_float(code, 4, 3, 7) for code in range(256)],
    "e4m3fnuz": [math.nan if code == 128 else _small_float(code, 4, 3, 8) for code in range(256)],
    "e8m0": [2.0 ** (code - 127) for code in range(255)] + [math.nan],
}


@functools.cache
def _table(name, device):
    return torch.tensor(CODES[name], dtype=torch.float64, device=device)


def _decode(name, codes):
    return _table(name, codes.device)[codes.view(torch.uint8).long()]


def floats(values):
    if values.dtype in (E4M3, FNUZ):
        return _decode("e4m3" if values.dtype == E4M3 else "e4m3fnuz", values)
    return _decode("e8m0", values) if values.itemsize == 1 else values.double()


def _nibbles(packed):
    shifts = torch.arange(0, 8 * packed.itemsize, 4, device=packed.device)
    return ((packed.long().unsqueeze(-1) >> shifts) & 15).flatten(1)


def matrix(weight, expert):
    """One expert's values, [N, K]."""
    values = weight.values[expert]
    if weight.format == "dense":
        return values.double()
    scales = floats(weight.scales[expert])
    if weight.format == "fp8":
        values, block = floats(values), weight.block
    else:
        codes = _nibbles(values)
        values = codes.double() - 8 if weight.format == "int4" else _table("e2m1", codes.device)[codes]
        block = (1, max(1, values.shape[1] // max(1, scales.shape[1])))
    rows, columns = (torch.arange(size, device=values.device) for size in values.shape)
    if weight.zeros is not None:
        values = values + 8 - (weight.zeros[expert] % 16).double()[:, columns // block[1]]
    values = values * scales[(rows // block[0])[:, None], columns // block[1]]
    if weight.format == "nvfp4":
        halves = weight.global_scale[expert].double().reshape(-1)
        values = values * halves[rows * len(halves) // max(1, len(rows))][:, None]
    return values


def nearest_e4m3(values, dtype=E4M3):
    """Saturating, ties to even."""
    largest, least_normal = (448, 2.0**-6) if dtype == E4M3 else (240, 2.0**-7)
    values = values.double().clamp(-largest, largest)
    # Masking off sign and mantissa leaves the power of two at or below the magnitude.
    power = (values.view(torch.int64) & 0x7FF0000000000000).view(torch.float64)
    step = power.clamp(least_normal, 256) / 8
    return (values / step).round() * step


def _through_8_bits(values, precision, static_scale, fp8):
    """The rule is in fp32: one scale per token and 128 channels, which maps their largest to the top code."""
    nearest, top = torch.round, 127
    if precision == "fp8":
        nearest, top = functools.partial(nearest_e4m3, dtype=fp8), SCALED_AMAX[fp8]
    values = values.float()
    if static_scale is not None:
        return nearest(values / static_scale) * static_scale.double()
    width = values.shape[1]
    groups = torch.nn.functional.pad(values, (0, -width % 128)).unflatten(1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30).double() / top).float()
    return (nearest(groups / scales) * scales.double()).flatten(1)[:, :width]


def _activate(experts, projected):
    is_oai = experts.activation == "swiglu_oai"
    limit = experts.limit or {"swiglu_oai": 7.0, "swiglu_step": 7.0, "situ": 25.0}.get(
        experts.activation, math.inf
    )
    if experts.gate_layout == "none":
        gate, up = projected, None
    elif experts.gate_layout == "interleaved":
        gate, up = projected[:, 0::2], projected[:, 1::2]
    else:
        gate, up = projected.tensor_split(2, dim=1)
    if experts.activation == "situ":
        cap = experts.alpha or 4.0
        gate = cap * (gate / cap).tanh() * gate.sigmoid()
        return gate if up is None else gate * (up if limit == math.inf else limit * (up / limit).tanh())
    if experts.activation != "swiglu_step":
        gate = gate.clamp(max=limit)
    match experts.activation:
        case "swiglu_step":
            gate = (gate * gate.sigmoid()).clamp(max=limit)
        case "silu":
            gate = gate * gate.sigmoid()
        case "gelu":
            gate = torch.nn.functional.gelu(gate)
        case "gelu_tanh":
            gate = torch.nn.functional.gelu(gate, approximate="tanh")
        case "swiglu_oai":
            gate = gate * (gate * (1.702 if experts.alpha is None else experts.alpha)).sigmoid()
        case "relu2":
            gate = gate.clamp(min=0).square()
    return gate if up is None else gate * (up.clamp(-limit, limit) + is_oai)


def _project(experts, stage, expert, inputs, factor=1.0):
    weight, bias = ((experts.gate_up, experts.gate_up_bias), (experts.down, experts.down_bias))[stage]
    if experts.input_precision != "native" and inputs.numel() > 0:
        scales = experts.input_scales and experts.input_scales[stage]
        scale = None if scales is None else scales[expert % len(scales)]
        inputs = _through_8_bits(
            inputs, experts.input_precision, scale, FNUZ if weight.values.dtype == FNUZ else E4M3
        )
    projected = inputs @ matrix(weight, expert).T * factor
    return projected if bias is None else projected + bias[expert].double()


def moe(x, experts, ids, gates, gate_input=False):
    count = experts.down.values.shape[0]
    local_of = range(count) if experts.expert_map is None else experts.expert_map.tolist()
    slots_of = [[] for _ in range(count)]
    for slot, chosen in enumerate(ids.flatten().tolist()):
        if 0 <= chosen < len(local_of) and 0 <= local_of[chosen] < count:
            slots_of[local_of[chosen]].append(slot)
    inputs, gates, top_k = x.double(), gates.double().reshape(-1, 1), ids.shape[1]
    outputs = inputs.new_zeros(ids.numel(), x.shape[1])
    indices = ids.new_tensor(list(itertools.chain(*slots_of))).long().split([len(each) for each in slots_of])
    for expert, index in enumerate(indices):
        if len(index):
            before, after = (gates[index], 1.0) if gate_input else (1.0, gates[index])
            intermediate = _activate(experts, _project(experts, 0, expert, inputs[index // top_k], before))
            outputs[index] = _project(experts, 1, expert, intermediate) * after
    return outputs.unflatten(0, ids.shape).sum(1)


def rms_norm(x, weight, epsilon=1e-6, residual=None, pending=None):
    """The result, and the sum with the residual stream, which is taken in fp32 and then rounded."""
    total = sum(each.float() for each in (residual, pending, x) if each is not None)
    values, summed = total.double(), total.to(x.dtype)
    return values * weight.double() / (values.square().mean(-1, keepdim=True) + epsilon).sqrt(), summed


def linear(x, weight, bias=None, norm=None, epsilon=1e-6, residual=None, pending=None, activation=None, **_):
    """The result, and the L2 norm of each value's terms, which sets the size of its rounding errors."""
    inputs = x.double() if norm is None else rms_norm(x, norm, epsilon, residual, pending)[0]
    if activation == "silu":
        gate, up = inputs.tensor_split(2, dim=1)
        inputs = gate * gate.sigmoid() * up
    inputs = inputs[:, None] if x.dim() == 2 else inputs
    out = inputs.new_empty(*inputs.shape[:2], weight.shape[1])
    sizes = torch.empty_like(out)
    for index in range(weight.shape[0]):
        values = matrix(weight, index).T
        out[:, index] = inputs[:, index] @ values
        sizes[:, index] = (inputs[:, index].square() @ values.square()).sqrt()
    if x.dim() == 2:
        out, sizes = out[:, 0], sizes[:, 0]
    return out if bias is None else out + bias.double(), sizes


def _best(keys, count):
    """The first `count` places in descending order, and the least gap that decided them."""
    ordered, places = keys.sort(dim=1, descending=True, stable=True)
    gaps = -torch.nn.functional.pad(ordered, (0, 1), value=-math.inf)[:, : count + 1].diff(dim=1)
    return places[:, :count], gaps.amin(1)


def route(
    logits, top_k, score="softmax", normalize=True, epsilon=0.0, bias=None, groups=1, top_groups=1, scale=1.0
):
    """Returns ids, gates, and which rows are clear: fp32 rounding of score + bias cannot reorder them."""
    logits = logits.double()
    scores = {
        "softmax": lambda: logits.softmax(1),
        "sigmoid": logits.sigmoid,
        "sqrt_softplus": lambda: torch.nn.functional.softplus(logits, threshold=700).sqrt(),
    }[score]()
    grouped = (logits if bias is None else scores + bias.double()).unflatten(1, (groups, -1))
    group_keys = grouped.topk(1 if bias is None else min(2, grouped.shape[2])).values.sum(2)
    best_groups, group_gap = _best(group_keys, top_groups)
    closed = torch.ones_like(group_keys, dtype=torch.bool).scatter(1, best_groups, False)
    ids, gap = _best(grouped.masked_fill(closed[..., None], -math.inf).flatten(1), top_k)
    gates = scores.gather(1, ids)
    if normalize:
        gates = gates / (gates.sum(1, keepdim=True) + epsilon)
    return ids, gates * scale, (torch.minimum(gap, group_gap) > 5e-6) | (bias is None)


def row_errors(actual, expected):
    """Each row's L2 error over max(that row's norm, the batch's RMS row norm)."""
    norms = expected.norm(dim=1)
    return (actual.double() - expected).norm(dim=1) / norms.clamp(min=norms.square().mean().sqrt())


def tolerance(dtype, hidden, intermediate):
    return {torch.bfloat16: 6e-3, torch.float16: 1.5e-3}[dtype] * (
        2 if min(hidden, intermediate) < 128 else 1
    )
