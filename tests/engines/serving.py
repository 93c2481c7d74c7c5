"""Starts an engine's server on the loopback interface."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import tokenizers
import transformers

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]


def with_tokenizer(folder, size=64):
    """Its words are w0, w1 and so on."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def running(command, log, variables, ready, patience):
    """Starts a server on a free port. Yields a function that waits for `ready`, and gives the URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=os.environ | variables, stdout=output, stderr=output, start_new_session=True
        )

    def url():
        deadline = time.monotonic() + patience
        while ready not in log.read_text():
            assert server.poll() is None, log.read_text()[-8000:]
            assert time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.2)
        return f"http://127.0.0.1:{port}"

    try:
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextlib.contextmanager
def served(folder, log, *flags, **variables):
    """Starts `vllm serve`. Yields a function that waits for it, and gives an `openai` client."""
    import openai

    with running(
        [*VLLM, "serve", folder, *flags], log, variables, "Application startup complete", 600
    ) as url:
        yield lambda: openai.OpenAI(base_url=f"{url()}/v1", api_key="none")
