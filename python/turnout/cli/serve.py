"""`turnout serve`."""

import contextlib
import gc
import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from turnout.cli import options


def serve(
    model: options.Model,
    host: Annotated[str, typer.Option(help="0.0.0.0 is every address: set --api-key too.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's id in requests and answers.", show_default="MODEL")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="TURNOUT_API_KEY", help="Requests must bring it as a bearer token.")
    ] = None,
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
    # typer takes an empty variable for an unset one, which would leave the server open.
    key = os.environ.get("TURNOUT_API_KEY") if api_key is None else api_key
    for option, value in (("--served-model-name", served_model_name), ("--api-key or TURNOUT_API_KEY", key)):
        if value is not None and (not value or value != value.strip()):
            raise ValueError(f"{option} is empty or has spaces around it; expected text without them.")
    # On the CPU, PyTorch's oneDNN keeps a kernel for each of up to 1024 shapes, and every batch size is one.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")
    template = None if chat_template is None else chat_template.read_text(encoding="utf-8-sig")
    # Before the model loads, so that a port in use costs no wait.
    with _listening(host, port) as listener:
        chosen = options.real_device(device)
        try:
            from turnout._serve.guard import Access
            from turnout._serve.server import Server
        except ModuleNotFoundError as error:
            package = str(error.name).partition(".")[0]
            raise ValueError(f"Serving needs {package}: pip install 'turnout[serve]'.") from None
        from turnout._serve.engine import start_engine
        from turnout.integrations.transformers import from_pretrained

        tokenizer = options.tokenizer(
            options.causal_model(model, revision), trust_remote_code, chat=not template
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
        with contextlib.closing(start_engine(loaded, tokenizer, cache_tokens)) as engine:
            bound, port = listener.getsockname()[:2]
            access = Access(api_key, host if ipaddress.ip_address(bound).is_loopback else None)
            name = served_model_name or model
            server = Server(engine, tokenizer, loaded.generation_config, name, access)
            # A full collection of all that is loaded would stop every stream for a moment.
            gc.freeze()
            address = f"{f'[{host}]' if ':' in host else host}:{port}"
            print(
                f"Serving {name} at http://{address}/v1, with a context of {engine.context}.",
                file=sys.stderr,
            )
            server.run([listener])


def _listening(host: str, port: int) -> socket.socket:
    if not host:
        raise ValueError("--host is ''; expected an address, such as 127.0.0.1, or 0.0.0.0 for every one.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"Cannot listen on --host {host} --port {port}: {error.strerror}.") from None
