"""Records layers of a pretrained model with their real activations, for a machine that cannot download it.

    python tests/models/recording.py FOLDER 12:mxfp4 23:bf16:96
    TURNOUT_RECORDINGS=FOLDER pytest tests/models/test_real_model.py -k replay -m gpu

LAYER:FORMAT[:CHANNELS] keeps the first CHANNELS of each expert. A whole layer is 101 MB in bf16 and 27 MB in
MXFP4.
"""

import argparse
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import turnout

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
VERSION = "1"
TEXT = """\
A turnout lets a train pass from one track to another. Two tapered rails, the points, slide sideways \
between the fixed stock rails, and the flanges of the wheels follow whichever gap is open. Where the two \
routes cross there is a casting called the frog, and opposite it a check rail keeps each axle from \
taking the wrong side.

In the nineteenth century a worker threw every lever by hand. Signal boxes later gathered the levers in \
one room, and interlocking made it impossible to clear a signal over points that lay the wrong way. \
Today an electric motor does the work in about three seconds, and a heater keeps the snow out.

Question: a yard has 14 tracks that all branch from one line. How many turnouts does it need?
Answer: each turnout adds one track, so it needs 14 - 1 = 13.

def reachable(yard, start):
    seen, stack = {start}, [start]
    while stack:
        for track in yard[stack.pop()]:
            if track not in seen:
                seen.add(track)
                stack.append(track)
    return seen

Die Weiche ist das teuerste Stück des Gleises. L'aiguillage doit être graissé chaque semaine.
"""


def token_ids():
    return transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids


@torch.no_grad()
def record(model, folder, specs):
    """`model` is the stock one in bf16, and `specs` holds (layer, format, channels)."""
    blocks = {layer: model.model.layers[layer].block_sparse_moe for layer, _, _ in specs}
    inputs = {}
    hooks = [
        block.register_forward_pre_hook(lambda block, arguments: inputs.update({block: arguments[0][0]}))
        for block in blocks.values()
    ]
    logits = model(token_ids()).logits
    for hook in hooks:
        hook.remove()
    folder.mkdir(parents=True, exist_ok=True)
    for layer, format, channels in specs:
        block = blocks[layer]
        tensors = {"x": inputs[block], "router": block.router.weight}
        weights = {
            "gate_up": block.experts.gate_up_proj.unflatten(1, (2, -1))[:, :, :channels].flatten(1, 2),
            "down": block.experts.down_proj[:, :, :channels],
        }
        for name, values in weights.items():
            if format == "mxfp4":
                packed = turnout.quantize(values, "mxfp4")
                values, tensors[f"{name}_scales"] = packed.values, packed.scales
            tensors[name] = values.contiguous()
        metadata = {"version": VERSION, "model": MODEL, "top_k": str(block.router.top_k)}
        save_file(tensors, folder / f"layer{layer}-{format}.safetensors", metadata)
    return logits


def read(path, device):
    """(x, the router's weight, top_k, the experts)."""
    with safe_open(path, "pt", device=device) as file:
        metadata, tensors = file.metadata(), file.get_tensors()
    assert metadata["version"] == VERSION
    weights = [
        turnout.Weight.mxfp4(tensors[name], tensors[f"{name}_scales"])
        if f"{name}_scales" in tensors
        else turnout.Weight.dense(tensors[name])
        for name in ("gate_up", "down")
    ]
    return tensors["x"], tensors["router"], int(metadata["top_k"]), turnout.Experts(*weights)


def spec(text):
    layer, format, *channels = text.split(":")
    if format not in ("bf16", "mxfp4"):
        raise ValueError(text)
    return int(layer), format, int(channels[0]) if channels else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("specs", nargs="+", type=spec, metavar="LAYER:FORMAT[:CHANNELS]")
    arguments = parser.parse_args()
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    record(stock, arguments.folder, arguments.specs)
