"""A checkpoint's files, in a folder or on the Hugging Face Hub, fetched and mapped only when needed."""

import codecs
import fnmatch
import functools
import glob
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open
from torch import Tensor

from turnout import _arguments

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_LFS_POINTER = b"version https://git-lfs."
_WEIGHT_SUFFIXES = ("safetensors", "index.json", "bin", "pt", "pth", "h5", "msgpack")
_WEIGHT_STEMS = ("model", "pytorch_model", "tf_model", "flax_model", "consolidated")
# Paths inside the folder. A `*` also matches a slash, as it does on the Hub.
_NOT_COMPANIONS = (
    *(".*", "*/.*", "*__pycache__/*", "lost+found/*"),
    # The same weights for other programs, and a trainer's state.
    *map("".join, itertools.product(_WEIGHT_STEMS, (".", ".*.", "-*-of-*."), _WEIGHT_SUFFIXES)),
    *("*.gguf", "original/*", "metal/*", "onnx/*", "openvino/*", "checkpoint-*/*", "optimizer.*"),
)
# What a model is loaded with: its tokenizer, its settings and any code of its own.
_LOADED = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")

# Pages read through a mapping stay in the process until it is closed, and would be a second copy of the
# weights. Opening a file again parses its header again, so the allowance grows with the header.
_MAPPED_BYTES = 4 << 20
_MAPPED_BYTES_PER_TENSOR = 16 << 10


class Header(NamedTuple):
    dtype: str
    """As safetensors spells it: BF16, U8, F8_E4M3."""
    shape: tuple[int, ...]


class Files:
    """`hub` holds options of `hf_hub_download`. With `headers_only`, a header costs no download."""

    def __init__(self, source: str | os.PathLike[str], *, headers_only: bool = False, **hub: Any) -> None:
        if not isinstance(source, str | os.PathLike):
            raise _arguments.wrong_type("checkpoint", source, "a folder or a Hub id")
        self.name = os.fspath(source)
        if not self.name:
            raise ValueError("checkpoint is ''; expected a folder or a Hub id.")
        self._headers_only = headers_only
        self._hub: dict[str, Any] | None = None
        self.folder = Path(self.name).expanduser()
        if self.folder.is_file():
            raise ValueError(f"checkpoint {self.name!r} is a file; expected the folder that holds {CONFIG}.")
        if not self.folder.is_dir():
            self.folder = self._find_on_hub(hub)
            # The snapshot's folder is named after its commit, so every later file is of the same one.
            self._hub = {**hub, "revision": self.folder.name}
        elif hub.get("revision") not in (None, "main"):  # Many callers pass the Hub's default to anything.
            raise ValueError(
                f"revision is {hub['revision']!r}; expected none, since {self.name} is a folder."
            )
        config = self.json(CONFIG)
        if config is None:
            in_cache = (self.folder / "snapshots").is_dir()
            expected = (
                "its Hub id, or a folder in its snapshots" if in_cache else "a model as transformers saves it"
            )
            raise FileNotFoundError(f"{self.name} has no {CONFIG}; expected {expected}.")
        self.config = config
        self._weight_map: dict[str, str] | None = None
        self._headers: dict[str, dict[str, Header]] = {}
        self._mapped: dict[str, Any] = {}
        self._mapped_bytes = 0

    def _find_on_hub(self, hub: dict[str, Any]) -> Path:
        try:
            return Path(str(huggingface_hub.hf_hub_download(self.name, CONFIG, **hub))).parent
        except HFValidationError:
            cause = "not a valid Hub id"
        except GatedRepoError:
            cause = "gated on the Hub: accept its terms there, then run `hf auth login`"
        except RepositoryNotFoundError:
            cause = "not a model on the Hub that you can read"
        except RevisionNotFoundError:
            cause = f"the Hub has no revision {hub.get('revision')!r} of it"
        except LocalEntryNotFoundError:
            cause = "neither in the Hub's cache nor to be had from the Hub"
        except EntryNotFoundError:
            cause = f"has no {CONFIG} on the Hub"
        except HfHubHTTPError as error:
            cause = f"the Hub answered {error.response.status_code} for it"
        raise FileNotFoundError(f"checkpoint {self.name!r} is not a folder, and {cause}.")

    def path(self, file: str) -> Path | None:
        """The file on this machine, downloaded if need be, or None if the checkpoint lacks it."""
        path = self.folder / file
        if not path.is_file() and self._hub is not None:
            try:
                huggingface_hub.hf_hub_download(self.name, file, **self._hub)
            except EntryNotFoundError:
                return None
        _refuse_broken_link(path)
        return path if path.is_file() else None

    @property
    def revision(self) -> str | None:
        """The commit, on the Hub."""
        return None if self._hub is None else self.folder.name

    @property
    def source(self) -> str:
        """What transformers should be given, with `revision`, to read the same files."""
        return os.fspath(self.folder) if self._hub is None else self.name

    def companions(self) -> list[str]:
        """Every file but the weights and hidden ones, in subfolders too, downloaded if need be."""
        skipped = [*_NOT_COMPANIONS, *map(glob.escape, set(self.weight_map.values()))]
        if self._hub is not None:
            self._download_all_but(skipped, self._hub)
        return sorted(_walk(self.folder, "", skipped, set(self.folder.resolve().parents)))

    def _download_all_but(self, skipped: list[str], hub: dict[str, Any]) -> None:
        """Offline, a cache will do that has what the model is loaded with."""
        try:
            huggingface_hub.snapshot_download(self.name, ignore_patterns=skipped, **hub)
        except LocalEntryNotFoundError:
            listed = (
                each.path
                for each in huggingface_hub.get_cached_repo_tree(
                    self.name, revision=self.revision, cache_dir=hub.get("cache_dir")
                )
            )
            absent = [
                name for name in listed if not _matches(name, skipped) and not (self.folder / name).exists()
            ]
            if needed := [name for name in absent if _matches(name, _LOADED)]:
                raise FileNotFoundError(
                    f"{self.name}: the Hub cannot be reached, and its cache lacks {', '.join(needed)}."
                ) from None
            warnings.warn(
                f"the Hub cannot be reached, so these are left out: {', '.join(absent)}.", stacklevel=2
            )

    def json(self, file: str) -> dict[str, Any] | None:
        path = self.path(file)
        if path is None:
            return None
        _refuse_pointer(path)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object.")
        return content

    def check_for_transformers(self, *files: str) -> None:
        """transformers passes over some damaged files in silence, and refuses others without naming them."""
        for file in files:
            if (path := self.path(file)) is None:
                continue
            _refuse_pointer(path)
            if path.suffix == ".json":
                self.json(file)
                if _starts_with(path, codecs.BOM_UTF8):
                    raise ValueError(f"{path} starts with a byte-order mark, which transformers cannot read.")

    @property
    def weight_map(self) -> dict[str, str]:
        """The file of each tensor."""
        if self._weight_map is None:
            self._weight_map = self._list_tensors()
        return self._weight_map

    def _list_tensors(self) -> dict[str, str]:
        # Saving one file over several leaves the old index behind; transformers prefers the file too.
        index = None if (self.folder / SINGLE).is_file() else self.json(INDEX)
        if index is None:
            return dict.fromkeys(self._headers_of(SINGLE), SINGLE)
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise ValueError(f"{self.name}: {INDEX} has no 'weight_map' from tensor names to file names.")
        for file in set(weight_map.values()):
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise ValueError(f"{self.name}: {INDEX} names {file!r}; expected a file inside the folder.")
        return weight_map

    def file_of(self, name: str) -> str:
        if name not in self.weight_map:
            raise ValueError(f"{self.name} has no tensor {name}, which its {CONFIG} calls for.")
        return self.weight_map[name]

    def unaccounted(self, name: str) -> ValueError:
        return ValueError(
            f"{self.name} has a tensor {name}, which Turnout does not apply "
            f"and {CONFIG} does not account for."
        )

    def header(self, name: str) -> Header:
        file = self.file_of(name)
        header = self._headers_of(file).get(name)
        if header is None:
            raise ValueError(f"{self.name}: {file} has no tensor {name}, though {INDEX} says so.")
        return header

    def _headers_of(self, file: str) -> dict[str, Header]:
        if file in self._headers:
            return self._headers[file]
        if self._headers_only and self._hub is not None and not (self.folder / file).is_file():
            try:
                remote = huggingface_hub.parse_safetensors_file_metadata(
                    self.name, file, revision=self.revision, token=self._hub.get("token")
                )
            except (EntryNotFoundError, OfflineModeIsEnabled):
                raise self._missing(file) from None
            headers = {name: Header(info.dtype, tuple(info.shape)) for name, info in remote.tensors.items()}
        else:
            opened = self._open(file)
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            headers = {
                name: Header(each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()
            }
        self._headers[file] = headers
        return headers

    def _missing(self, file: str) -> FileNotFoundError:
        where = "" if self._hub is None else ", or the Hub cannot be reached"
        if file == SINGLE:
            return FileNotFoundError(
                f"{self.name} has neither {SINGLE} nor {INDEX}{where}; Turnout reads safetensors only."
            )
        return FileNotFoundError(f"{self.name}: the file {file}, which {INDEX} lists, is missing{where}.")

    def _open(self, file: str) -> Any:
        path = self.path(file)
        if path is None:
            raise self._missing(file)
        try:
            return safe_open(path, framework="pt")
        except SafetensorError as error:
            _refuse_pointer(path)
            if re.search("[\udc80-\udcff]", os.fspath(path)):
                raise ValueError(
                    f"{os.fspath(path)!a} is not a UTF-8 path; safetensors opens no other."
                ) from None
            raise ValueError(
                f"{path} is not a whole safetensors file ({error}); it may be a download that was cut short."
            ) from None

    def check_weight_files(self) -> None:
        """For a caller that needs every weight file: finds a broken one before any is read."""
        for file in sorted(set(self.weight_map.values())):
            self._headers_of(file)

    def mapped(self, name: str, expert: int | None = None) -> Tensor:
        """A tensor, or one expert of it, still in its file: only what is copied from it is read."""
        self.header(name)
        file = self.weight_map[name]
        if self._mapped_bytes > max(_MAPPED_BYTES, _MAPPED_BYTES_PER_TENSOR * len(self._headers[file])):
            self.unmap()
        if file not in self._mapped:
            self._mapped[file] = self._open(file)
        tensor: Tensor = self._mapped[file].get_tensor(name)
        if expert is not None:
            tensor = tensor[expert]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def all_mapped(self, names: Iterable[str]) -> dict[str, Tensor]:
        """These tensors, each still in its file, which stays mapped for as long as they live."""
        opened = functools.cache(self._open)
        return {name: opened(self.file_of(name)).get_tensor(name) for name in names if self.header(name)}

    def unmap(self) -> None:
        self._mapped.clear()
        self._mapped_bytes = 0


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _refuse_broken_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing.")


def _walk(folder: Path, prefix: str, skipped: Sequence[str], above: set[Path]) -> Iterator[str]:
    """Follows links, except those that lead back up."""
    above = above | {folder.resolve()}
    for path in folder.iterdir():
        name = prefix + path.name + ("/" if path.is_dir() else "")
        if _matches(name, skipped):
            continue
        _refuse_broken_link(path)
        if path.is_file():
            yield name
        elif path.is_dir() and path.resolve() not in above:
            yield from _walk(path, name, skipped, above)


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(start)) == start


def _refuse_pointer(path: Path) -> None:
    if _starts_with(path, _LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer; expected the file itself, from `git lfs pull`.")
