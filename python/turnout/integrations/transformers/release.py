"""Which releases of transformers Turnout takes. It imports nothing that a release could move."""

import contextlib
import re
from collections.abc import Iterator

import transformers

OLDEST, NEWEST = (5, 19), (5, 27)
_OLDEST, _NEWEST = ("{}.{}".format(*series) for series in (OLDEST, NEWEST))
_WAY_OUT = f'Install "transformers=={_NEWEST}.*".'


def installed() -> str:
    return transformers.__version__


def _series() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", installed())[:2])


def is_tested() -> bool:
    return _series() in (OLDEST, NEWEST)


def refuse_if_old() -> None:
    if _series() < OLDEST:
        raise ImportError(f"transformers is {installed()}; expected {_OLDEST} or later. {_WAY_OUT}")


@contextlib.contextmanager
def refusing_what_moved(step: str, refusal: type[Exception] = RuntimeError) -> Iterator[None]:
    """On a release that was not tested, an error in `step` becomes a refusal that quotes it."""
    try:
        yield
    except Exception as error:
        if is_tested():
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise refusal(
            f"transformers is {installed()}, and Turnout was tested on {_OLDEST} and {_NEWEST}. "
            f"Something has moved, for {step} gave {cause}. {_WAY_OUT}"
        ) from error
