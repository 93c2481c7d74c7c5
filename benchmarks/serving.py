"""Times `turnout generate`, and `turnout serve` over HTTP, on a full-size gpt-oss-20b with random weights.

    python benchmarks/serving.py benchmarks/h200/serving.json

A second process runs the two commands as they are, but for the weights. This one is the client.
"""

import argparse
import concurrent.futures
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import IO, Any
from unittest import mock

MODEL = "gpt-oss-20b"
# The streams at once, and their temperature.
LOADS = ((1, 0.0), (32, 0.0), (1, 1.0), (32, 1.0))
WARM_UP_TOKENS = 4


def run_commands(length: int, device: str, overrides: dict[str, Any]) -> None:
    import tokenizers
    import torch
    import transformers

    import turnout
    from turnout.bench import random_model
    from turnout.cli import app

    config = transformers.GptOssConfig(**random_model.MODELS[MODEL] | overrides | {"eos_token_id": None})
    model = random_model.random_model(config, torch.empty(0, device=device).device)
    facts = {
        "turnout": turnout.__version__,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    facts["device"] = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"Facts: {json.dumps(facts)}", file=sys.stderr)

    # Each character of a prompt is a token, and each other token is a word.
    words = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words += (f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}w{n}" for n in range(config.vocab_size - len(words)))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("turnout.integrations.transformers.from_pretrained", return_value=model),
    ):
        random_model.write_headers(config, Path(folder))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        prompt = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz ", k=length))
        app(
            ["generate", folder, prompt, "--raw", "-n", str(length), "--device", device],
            standalone_mode=False,
        )
        with contextlib.suppress(KeyboardInterrupt):
            app(["serve", folder, "--port", "0", "--device", device], standalone_mode=False)


def wait_for(log: IO[str], pattern: str) -> re.Match[str]:
    for line in log:
        print(line, end="", file=sys.stderr)
        if match := re.search(pattern, line):
            return match
    raise SystemExit(f"The commands ended without a line like {pattern!r}.")


def complete(url: str, prompt: list[int], count: int, temperature: float) -> list[str]:
    """The words of one streamed answer."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": temperature, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        *chunks, last = (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))
    if (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) != (len(prompt), count):
        raise SystemExit(f"The usage is {last['usage']}; expected {len(prompt)} tokens in and {count} out.")
    return "".join(chunk["choices"][0]["text"] for chunk in chunks).split()


def measure(url: str, prompts: list[list[int]], count: int, temperature: float) -> dict[str, Any]:
    """From the first request to the last token, so prefill counts. Answers that are alike share experts."""
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as threads:
        start = time.perf_counter()
        answers = list(threads.map(lambda prompt: complete(url, prompt, count, temperature), prompts))
        seconds = time.perf_counter() - start
    return {
        "command": "serve",
        "streams": len(prompts),
        "temperature": temperature,
        "tokens_per_second": len(prompts) * count / seconds,
        "distinct_tokens": len({word for answer in answers for word in answer}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--length", type=int, default=1024, help="of each prompt, and of each answer")
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--config", type=json.loads, default={}, help="JSON that overrides the model's config"
    )
    parser.add_argument("--commands", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    length, draw = options.length, random.Random(0)
    if options.commands:
        return run_commands(length, options.device, options.config)

    def prompts(count: int) -> list[list[int]]:
        return [
            draw.choices(range(options.config.get("vocab_size", 200_000)), k=length) for _ in range(count)
        ]

    def record(result: dict[str, Any]) -> None:
        print(result, flush=True)
        run["serving"].append(result)
        options.output.write_text(json.dumps(run, indent=1) + "\n")

    command = [sys.executable, *sys.argv, "--commands"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert child.stderr is not None
            run = json.loads(wait_for(child.stderr, "Facts: (.*)")[1])
            run |= {"model": MODEL, "config": options.config, "length": length, "serving": []}
            rate = float(wait_for(child.stderr, rf" {length - 1} more at ([\d.]+) tokens/s")[1])
            record({"command": "generate", "streams": 1, "temperature": 0.0, "tokens_per_second": rate})
            url = wait_for(child.stderr, r"(http://\S+/v1)")[1]
            measure(url, prompts(4), WARM_UP_TOKENS, 1.0)
            for streams, temperature in LOADS:
                record(measure(url, prompts(streams), length, temperature))
        finally:
            child.terminate()
            print(child.communicate()[1], end="", file=sys.stderr)


if __name__ == "__main__":
    main()
