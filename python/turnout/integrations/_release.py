"""Which releases of an engine its plugin takes. The engine need not be imported for this."""

import contextlib
import functools
import importlib.metadata
import os
import re
from collections.abc import Iterator

_version = functools.cache(importlib.metadata.version)


class Release:
    def __init__(self, engine: str, tested: tuple[int, int], switch: str) -> None:
        """`switch` is the variable that lists the engine's plugins."""
        self._engine, self._tested, self._switch = engine, tested, switch
        self._tested_name = "{}.{}".format(*tested)
        self._way_out = f'Install "{engine.lower()}=={self._tested_name}.*", or take turnout out of {switch}.'

    def is_selected(self) -> bool:
        return "turnout" in map(str.strip, os.environ.get(self._switch, "").split(","))

    def installed(self) -> str:
        return _version(self._engine.lower())

    def _series(self) -> tuple[int, ...]:
        return tuple(int(number) for number in re.findall(r"\d+", self.installed())[:2])

    def is_tested(self) -> bool:
        return self._series() == self._tested

    def refuse_if_old(self) -> None:
        if self._series() < self._tested:
            raise RuntimeError(
                f"{self._engine} is {self.installed()}; Turnout's plugin needs {self._tested_name} or later. "
                f"{self._way_out}"
            )

    @contextlib.contextmanager
    def refusing_what_moved(self, step: str) -> Iterator[None]:
        """On a release that was not tested, an error in `step` becomes a refusal that quotes it."""
        try:
            yield
        except Exception as error:
            if self.is_tested():
                raise
            raise RuntimeError(
                f"{self._engine} is {self.installed()}, and Turnout's plugin was tested on "
                f"{self._tested_name}. Something has moved, for {step} gave {type(error).__name__}: "
                f"{str(error).rstrip('.')}. {self._way_out}"
            ) from error
