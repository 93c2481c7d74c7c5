"""The folder that a new checkpoint goes to. It holds a whole checkpoint, or no config.json."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from turnout import _staging
from turnout.checkpoint.files import CONFIG

_INSIDE = ".turnout.partial"
_MOVING = "moving.json"
# The root of an empty file system has one.
_LOST_AND_FOUND = "lost+found"


@contextlib.contextmanager
def new_checkpoint(destination: Path, mode: int) -> Iterator[Path]:
    """Yields a folder to fill, whose content becomes that of `destination` unless there is an error.

    A destination that exists is filled, not replaced: it may be a mount point or someone's working
    directory, and it has an owner and permissions of its own. A new one gets `mode`, less the umask.
    """
    if not destination.parent.is_dir():
        raise FileNotFoundError(
            f"{destination.parent} is not a folder; expected the output's parent to exist."
        )
    place = _staging.beside(destination)
    if destination.exists():
        if os.path.lexists(place):  # from a run that began before the destination was made
            with contextlib.suppress(PermissionError), _staging.staging(place, destination) as staged:
                _roll_back(staged, destination)
        place = destination / _INSIDE
        if not place.exists():
            _check_empty(destination)
    with _staging.staging(place, destination) as staged:
        _roll_back(staged, destination)
        _staging.remove(staged)
        _check_empty(destination)
        folder = staged / "files"
        folder.mkdir(mode, parents=True)
        try:
            yield folder
            for path in filter(Path.is_file, folder.rglob("*")):
                _staging.flush(path)
            if destination.exists():
                _move_in(staged, destination)
            else:
                folder.rename(destination)
        finally:
            _roll_back(staged, destination)


def _check_empty(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise FileExistsError(f"{destination} exists; expected a new or empty folder, not a file.")
    if held := set(os.listdir(destination)) - {_INSIDE, _LOST_AND_FOUND}:
        raise FileExistsError(
            f"{destination} exists; expected a new or empty folder, but it holds {min(held)}."
        )


def _move_in(staged: Path, destination: Path) -> None:
    """config.json goes last, since nothing loads a folder without it."""
    _check_empty(destination)
    names = sorted(os.listdir(staged / "files"), key=lambda name: name == CONFIG)
    draft = staged / "draft.json"
    draft.write_text(json.dumps(names))
    draft.rename(staged / _MOVING)
    for name in names:
        (staged / "files" / name).rename(destination / name)


def _roll_back(staged: Path, destination: Path) -> None:
    """Undoes a `_move_in` that was cut short."""
    if (staged / _MOVING).exists() and (staged / "files" / CONFIG).exists():
        moved = set(json.loads((staged / _MOVING).read_text())) - set(os.listdir(staged / "files"))
        for name in moved.intersection(os.listdir(destination)):
            _staging.remove(destination / name)
        (staged / _MOVING).unlink()
