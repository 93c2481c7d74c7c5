"""Which releases of vLLM the plugin takes. vLLM need not be imported for this."""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import Iterator

TESTED = (0, 36)
_TESTED_NAME = "{}.{}".format(*TESTED)
_WAY_OUT = f'Install "vllm=={_TESTED_NAME}.*", or take turnout out of VLLM_PLUGINS.'


@functools.cache
def installed() -> str:
    return importlib.metadata.version("vllm")


def _series() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", installed())[:2])


def is_tested() -> bool:
    return _series() == TESTED


def refuse_if_old() -> None:
    if _series() < TESTED:
        raise RuntimeError(
            f"vLLM is {installed()}; Turnout's plugin needs {_TESTED_NAME} or later. {_WAY_OUT}"
        )


@contextlib.contextmanager
def refusing_what_moved(step: str) -> Iterator[None]:
    """On a release that was not tested, an error in `step` becomes a refusal that quotes it."""
    try:
        yield
    except Exception as error:
        if is_tested():
            raise
        raise RuntimeError(
            f"vLLM is {installed()}, and Turnout's plugin was tested on {_TESTED_NAME}. Something has moved, "
            f"for {step} gave {type(error).__name__}: {str(error).rstrip('.')}. {_WAY_OUT}"
        ) from error
