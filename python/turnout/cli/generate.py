"""`turnout generate`."""

import contextlib
import math
import queue
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from turnout.cli import options

if TYPE_CHECKING:
    from turnout._serve.interface import Engine, Output, Sampling
    from turnout._serve.vocabulary import TextStream


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - to read standard input.")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="Stop here.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For sampling.")] = 0,
    chat: Annotated[bool, typer.Option("--chat/--raw", help="Use the model's chat template, if any.")] = True,
    device: options.Device = None,
    dtype: options.ModelDType = None,
    input_precision: options.InputPrecision = "native",
    revision: options.Revision = None,
    tuning: options.Tuning = None,
) -> None:
    """Stream text from a model on Turnout, then report tokens per second."""
    if not math.isfinite(temperature):
        raise ValueError(f"--temperature is {temperature}; expected a finite number.")
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape")
    if not prompt.strip():
        raise ValueError("PROMPT is empty; expected some text.")
    if any(0xD800 <= ord(character) <= 0xDFFF for character in prompt):
        raise ValueError("PROMPT is not valid UTF-8.")
    chosen = options.real_device(device)

    source = options.causal_model(model, revision)

    from turnout.integrations.transformers import from_pretrained, model_config

    config = model_config(source).get_text_config()
    tokenizer = options.tokenizer(source, chat=chat)

    from turnout._serve.engine import room_in_tokens, start_engine
    from turnout._serve.prompts import Prompts
    from turnout._serve.vocabulary import TextStream, Vocabulary
    from turnout.checkpoint.rope import context_length

    vocabulary = Vocabulary(tokenizer)
    if chat and tokenizer.chat_template:
        try:
            tokens = Prompts(vocabulary).chat([{"role": "user", "content": prompt}]).tokens
        except ValueError as error:
            raise ValueError(f"{model}: its chat template fails: {error.__cause__ or error}") from None
    else:
        tokens = tokenizer.encode(prompt)
    length, context = len(tokens), context_length(config)
    if length == 0:
        raise ValueError(f"{model}: its tokenizer gives no tokens for PROMPT; expected at least one.")
    if length >= context:
        raise ValueError(f"PROMPT has {length} tokens; expected fewer than the model's context of {context}.")

    loaded: Any = from_pretrained(
        model,
        device=chosen,
        dtype=None if dtype is None else options.torch_dtype(dtype),
        input_precision=input_precision,
        tuning=tuning,
        revision=revision,
    )
    limit = min(max_new_tokens, context - length)
    if (room := max(1, room_in_tokens(loaded) - length)) < limit:
        print(f"{chosen} has memory for {room} new tokens, so generation stops there.", file=sys.stderr)
        limit = room
    sampling = _sampling(loaded.generation_config, limit, temperature, seed)
    with contextlib.closing(start_engine(loaded, tokenizer, length + limit, max_requests=1)) as engine:
        start, first, *later = _stream(engine, tokens, sampling, TextStream(vocabulary))
    summary = f"{length} prompt tokens and the first new one in {first - start:.2f} s"
    if later:
        summary += f"; {len(later)} more at {len(later) / (later[-1] - first):.1f} tokens/s"
    print(f"{summary}, on {chosen}", file=sys.stderr)


def _sampling(defaults: Any, limit: int, temperature: float, seed: int) -> "Sampling":
    from turnout._serve.interface import Sampling

    stated = {name: getattr(defaults, name) for name in ("top_k", "top_p", "min_p", "repetition_penalty")}
    applied = {name: value for name, value in stated.items() if value is not None and value >= 0}
    return Sampling(limit, temperature, seed=seed, **applied)


def _stream(engine: "Engine", prompt: list[int], sampling: "Sampling", text: "TextStream") -> list[float]:
    """Prints the answer, and returns the times of the request and of each token."""
    outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
    times, is_over = [time.perf_counter()], False
    engine.submit(prompt, sampling, outputs.put)
    while not is_over:
        output = outputs.get()
        times.append(time.perf_counter())
        if output.token is None:
            raise RuntimeError(output.error)
        if output.finish_reason != "stop":
            print(text.step(output.token), end="", flush=True)
        is_over = output.finish_reason is not None
    print(text.rest())
    return times
