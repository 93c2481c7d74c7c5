"""`turnout serve`."""

import contextlib
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from turnout.cli import options


def serve(
    model: options.Model,
    host: Annotated[str, typer.Option(help="There is no authentication: expose it with care.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    cache_tokens: Annotated[
        int | None,
        typer.Option(
            min=16,
            max=2**28,
            help="The KV cache's size, over all requests.",
            show_default="80% of a GPU's free memory; 32768 on the CPU",
        ),
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A Jinja file, in place of the model's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own tokenizer code.")
    ] = False,
    device: options.Device = None,
    dtype: options.ModelDType = None,
    input_precision: options.InputPrecision = "native",
    revision: options.Revision = None,
    tuning: options.Tuning = None,
) -> None:
    """Serve a model on Turnout through OpenAI's API: completions, chat, streams and tool calls."""
    template = None if chat_template is None else chat_template.read_text(encoding="utf-8-sig")
    # Before the model loads, so that a port in use costs no wait.
    with _listening(host, port) as listener:
        chosen = options.real_device(device)
        try:
            import uvicorn

            from turnout._serve.server import build_app
        except ModuleNotFoundError as error:
            package = str(error.name).partition(".")[0]
            raise ValueError(f"Serving needs {package}: pip install 'turnout[serve]'.") from None
        from turnout._serve.engine import Engine
        from turnout.checkpoint.loader import Checkpoint
        from turnout.integrations.transformers import from_pretrained

        tokenizer = options.tokenizer(
            Checkpoint(model, revision=revision), trust_remote_code, chat=not template
        )
        tokenizer.chat_template = template or tokenizer.chat_template
        loaded = from_pretrained(
            model,
            device=chosen,
            dtype=None if dtype is None else options.torch_dtype(dtype),
            input_precision=input_precision,
            tuning=tuning,
            revision=revision,
        )
        with contextlib.closing(Engine(loaded, tokenizer, cache_tokens)) as engine:
            address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            print(
                f"Serving {model} at http://{address}/v1, with a context of {engine.context}.",
                file=sys.stderr,
            )
            config = uvicorn.Config(
                build_app(engine, model), log_level="warning", timeout_graceful_shutdown=5
            )
            uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    if not host:
        raise ValueError("--host is ''; expected an address, such as 127.0.0.1, or 0.0.0.0 for every one.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"Cannot listen on --host {host} --port {port}: {error.strerror}.") from None
