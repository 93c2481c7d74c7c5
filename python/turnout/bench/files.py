"""Writing a result."""

from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a terminal
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
