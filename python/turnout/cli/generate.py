"""`turnout generate`."""

import math
import sys
import time
from typing import Annotated, Any

import typer

from turnout.cli import options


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

    import torch

    from turnout.checkpoint.loader import Checkpoint

    source = Checkpoint(model, revision=revision)

    from turnout.integrations.transformers import from_pretrained, model_config

    config = model_config(source)
    tokenizer = options.tokenizer(source, chat=chat)
    inputs = _encode(tokenizer, prompt, chat)
    length, context = inputs["input_ids"].shape[1], config.max_position_embeddings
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
    sampling = {"do_sample": True, "temperature": temperature} if temperature > 0 else {"do_sample": False}
    torch.manual_seed(seed)
    stream = _TimedStream(tokenizer)
    limit = min(max_new_tokens, context - length)
    loaded.generate(**inputs.to(chosen), max_new_tokens=limit, streamer=stream, **sampling)
    print(f"{stream.summary(length)}, on {chosen}", file=sys.stderr)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> Any:
    from jinja2 import TemplateError

    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        try:
            return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        except TemplateError as error:
            raise ValueError(f"{tokenizer.name_or_path}: its chat template fails: {error}") from None
    return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)


class _TimedStream:
    """A streamer for `generate`, which puts the prompt first and then each new token."""

    def __init__(self, tokenizer: Any) -> None:
        import transformers

        self._text = transformers.TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        self._times: list[float] = []

    def put(self, tokens: Any) -> None:
        self._times.append(time.perf_counter())
        self._text.put(tokens)

    def end(self) -> None:
        self._text.end()

    def summary(self, prompt_tokens: int) -> str:
        start, first, *later = self._times
        text = f"{prompt_tokens} prompt tokens and the first new one in {first - start:.2f} s"
        if later:
            text += f"; {len(later)} more at {len(later) / (later[-1] - first):.1f} tokens/s"
        return text
