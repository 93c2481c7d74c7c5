"""Writing a result."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

from turnout import _staging

_ACL = "system.posix_acl_access"


def write_whole(path: Path, content: bytes) -> None:
    """Whole or not at all. A file that is replaced keeps its owner, its permissions and its other names."""
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    target = path.resolve()
    with _staging.staging(_staging.beside(target), path, wait=True) as staged:
        _staging.remove(staged)
        staged.write_bytes(content)
        _staging.flush(staged)
        if not target.exists():
            staged.replace(target)
        elif not _replaced(target, staged):
            staged.unlink()  # It has shown that there is room.
            target.write_bytes(content)


def _is_stream(path: Path) -> bool:
    """A pipe, a terminal, or the file that this process prints to."""
    if not path.is_file():
        return path.exists()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return False


def _replaced(target: Path, staged: Path) -> bool:
    """False if no new file can stand in for `target`: it is hard-linked, another user's, or a mount point."""
    old = target.stat()
    if old.st_nlink > 1:
        return False
    with contextlib.suppress(OSError, AttributeError):  # It may have inherited the folder's default ACL.
        os.removexattr(staged, _ACL)
    try:
        os.chown(staged, old.st_uid, old.st_gid)
        shutil.copystat(target, staged)
        os.utime(staged)
        staged.replace(target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBUSY):
            raise
        return False
    return True
