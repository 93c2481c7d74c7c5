"""The hidden folder in which a command writes its output, before it moves that into place."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

# Leaves room for the rest of a name of 255 bytes.
_NAME_BYTES = 240


def beside(output: Path) -> Path:
    """The name is fixed, so that a run finds what a killed one left."""
    return output.with_name(f".{os.fsdecode(os.fsencode(output.name)[:_NAME_BYTES])}.partial")


@contextlib.contextmanager
def staging(folder: Path, output: Path, *, wait: bool = False) -> Iterator[Path]:
    """Holds the private `folder` for this process alone, and yields a path in it to write `output` to.

    That path may hold a killed run's work. It is removed at the end, with `folder`.
    """
    lock = _claim(folder, output, wait)
    try:
        yield folder / "staged"
    finally:
        remove(folder / "staged")
        (folder / "lock").unlink(missing_ok=True)
        os.close(lock)
        with contextlib.suppress(OSError):  # Another run may have moved in.
            folder.rmdir()


def _claim(folder: Path, output: Path, wait: bool) -> int:
    """A locked descriptor. The system drops the lock of a process that dies."""
    while True:
        is_new = _make(folder, output)
        try:
            lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:  # Its holder has just finished.
            continue
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock), os.stat(folder / "lock")):
                    return lock
        except OSError as error:
            has_locks = error.errno == errno.EWOULDBLOCK
            if is_new and not has_locks:
                return lock
            os.close(lock)
            doubt = "" if has_locks else f" If there is none, remove {folder}."
            raise FileExistsError(
                f"{output} is being written by another run; expected one at a time.{doubt}"
            ) from None
        os.close(lock)


def _make(folder: Path, output: Path) -> bool:
    """False if it was there already."""
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            found = folder.lstat()
            # Whoever owns the parent could swap the output anyway.
            if found.st_uid not in (os.geteuid(), folder.parent.stat().st_uid):
                raise FileExistsError(
                    f"{folder} belongs to another user; expected it to be free for writing {output}."
                ) from None
            if not stat.S_ISDIR(found.st_mode):
                folder.unlink()
        return False
    return True


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Before a rename: a crash could otherwise leave the name without the data."""
    with path.open("rb") as stream:
        os.fsync(stream.fileno())
