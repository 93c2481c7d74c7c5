"""Times `turnout generate` on the CPU beside llama.cpp, on the same weights and threads.

    python benchmarks/cpu_generate.py MODEL path/to/llama-bench model-bf16.gguf

MODEL has bf16 weights, and llama.cpp's `convert_hf_to_gguf.py --outtype bf16` makes the GGUF file from it.
The two take turns, each in a process of its own, and generate as many tokens after as long a prompt.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys

import torch
from clock import timed

import turnout
from turnout.bench import machine
from turnout.checkpoint.files import Files

PROMPT = "Write a long history of railways, from the first wagonways to the present day. "


def token_bytes(model: str) -> float:
    """The weights that one token reads: its experts, and all else but an embedding that is not the head."""
    files = Files(model)
    chosen = files.config["num_experts_per_tok"] / files.config["num_local_experts"]
    total = 0.0
    for name in files.weight_map:
        shape = files.header(name).shape
        if "embed_tokens" not in name or "lm_head.weight" not in files.weight_map:
            total += 2 * math.prod(shape) * (chosen if len(shape) == 3 or ".experts." in name else 1)
    return total


def read_rates() -> dict[str, float]:
    """Bytes a second. PyTorch's is the ceiling of `turnout bench`, but `linear` can read faster."""
    described = machine.describe(torch.device("cpu"))
    values = torch.ones(1, max(8 * described.cache_bytes, 2**28) // 8192, 4096, dtype=torch.bfloat16)
    weight, x = turnout.Weight.dense(values), values[0, :1]
    seconds = min(timed(lambda: turnout.linear(x, weight)) for _ in range(28))
    return {"PyTorch": described.bytes_per_second, "linear": values.nbytes / seconds}


def run_turnout(model: str, prompt: str, tokens: int, threads: int) -> tuple[int, int, float]:
    """The prompt's tokens, the timed tokens, and their rate."""
    command = [sys.executable, "-m", "turnout", "generate", model, prompt, "--device=cpu", f"-n{tokens + 1}"]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stderr
    found = re.search(r"(\d+) prompt tokens .*; (\d+) more at ([\d.]+) tokens/s", log)
    if found is None:
        raise SystemExit(f"turnout generate gave no rate:\n{log}")
    return int(found[1]), int(found[2]), float(found[3])


def run_llama_cpp(program: str, gguf: str, depth: int, tokens: int, threads: int) -> float:
    options = {"-m": gguf, "-p": 0, "-d": depth, "-n": tokens, "-t": threads, "-r": 1, "-o": "json"}
    command = [program, *(str(word) for option in options.items() for word in option)]
    return float(json.loads(subprocess.check_output(command))[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("llama_bench")
    parser.add_argument("gguf")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=1, help="how often the prompt repeats its sentence")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(threads := arguments.threads)
    size = token_bytes(arguments.model)
    rates: dict[str, list[float]] = {"Turnout": [], "llama.cpp": []}
    ceilings = []
    for _ in range(arguments.rounds):
        ceilings.append(read_rates())
        depth, tokens, ours = run_turnout(
            arguments.model, PROMPT * arguments.repeats, arguments.tokens, threads
        )
        theirs = run_llama_cpp(arguments.llama_bench, arguments.gguf, depth, tokens, threads)
        rates["Turnout"].append(ours)
        rates["llama.cpp"].append(theirs)
        print(
            f"{tokens} tokens after {depth}: Turnout {ours:.1f}, llama.cpp {theirs:.1f} tokens/s; "
            f"load {os.getloadavg()[0]:.1f}"
        )
    medians = {name: statistics.median(each) for name, each in rates.items()}
    print("Medians:", ", ".join(f"{name} {rate:.1f} tokens/s" for name, rate in medians.items()))
    print(f"A token reads {size / 1e6:.0f} MB.")
    for reader in ceilings[0]:
        ceiling = max(each[reader] for each in ceilings)
        shares = ", ".join(f"{name} {rate * size / ceiling:.0%}" for name, rate in medians.items())
        print(f"Of the floor that {reader}'s fastest read sets, {ceiling / 1e9:.1f} GB/s: {shares}")


if __name__ == "__main__":
    main()
