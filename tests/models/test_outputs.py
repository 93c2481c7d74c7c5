"""The files that commands write: nothing is lost, made more readable, or left behind."""

import concurrent.futures
import errno
import json
import os
import signal
import stat
import struct
from pathlib import Path

import pytest
import torch
import transformers

import turnout
from models.support import LAYER, edited, relative_error, with_tokenizer
from models.test_writer import write
from turnout.bench.files import write_whole
from turnout.checkpoint import writer

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
ACL = "system.posix_acl_access"


@pytest.fixture
def source(saved):
    return saved("olmoe")[0]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def tree(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def assert_whole(folder, source):
    before, after = (turnout.load_layer(each, LAYER).experts.down for each in (source, folder))
    assert relative_error(after.dequantize(), before.values) < 0.035
    assert not [name for name in tree(folder.parent) if Path(name).name.startswith(".")]


def killed(owner, name, calls, work):
    """Runs `work` in a child, which SIGKILL ends after that many calls of a function."""
    if (child := os.fork()) == 0:
        real, count = getattr(owner, name), iter(range(calls - 1, -1, -1))

        def fatal(*given, **options):
            result = real(*given, **options)
            if next(count) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            setattr(owner, name, fatal)
            work()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def test_every_file_but_the_weights_is_copied(source, tmp_path):
    model = with_tokenizer(edited(source, tmp_path / "model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = {"default": "plain", "tool_use": "tools"}
    tokenizer.save_pretrained(model)
    kept = ["README.md", "USE_POLICY", "vocab.bpe", "code/deep/parse.py", "draft/model.safetensors"]
    kept += ["modeling/vocab.bin", "model_mtp.safetensors"]
    left = [".env", ".git/HEAD", "original/params.json", "pytorch_model.bin", "consolidated.safetensors"]
    for name in (*kept, *left):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(name)
    (model / "linked").symlink_to("code/deep")
    (model / "code/loop").symlink_to("..")
    (model / "USE_POLICY").chmod(0o600)
    (model / "code").chmod(0o700)
    model.chmod(0o750)
    (model / "model.safetensors").chmod(0o640)

    out = write(model, model / "out", "fp8")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template
    assert [(out / name).read_text() for name in (*kept, "linked/parse.py")] == [*kept, kept[3]]
    assert not tree(out) & {*left, "out", "code/loop", "model.safetensors"}
    assert [mode(out / name) for name in ("USE_POLICY", "README.md", "code", ".")] == [
        0o600,
        0o644,
        0o700,
        0o750,
    ]
    assert {mode(path) for path in out.glob("model-*")} == {0o640}


def test_a_broken_link_is_named(source, tmp_path):
    model = edited(source, tmp_path / "model")
    (model / "vocab.bpe").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"vocab\.bpe is a link to gone"):
        write(model, tmp_path / "out", "fp8")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("spelling", ["path", "link", "current"])
def test_a_folder_that_exists_is_filled_in_place(source, tmp_path, monkeypatch, spelling):
    """The same inode has the same owner and ACL, and may be a mount point."""
    out = tmp_path / "out"
    out.mkdir(0o700)
    (out / "lost+found").mkdir()
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(out)
    before, parent = out.stat(), tmp_path.stat()
    write(source, {"path": out, "link": tmp_path / "link", "current": Path()}[spelling], "fp8")
    assert (out.stat().st_ino, mode(out)) == (before.st_ino, 0o700)
    assert tmp_path.stat().st_mtime_ns == parent.st_mtime_ns
    assert (out / "lost+found").is_dir()
    assert_whole(out, source)


@pytest.mark.parametrize(
    ("existed", "exists", "moment"),
    [
        (False, False, (writer, "save_file", 2)),
        (False, True, (writer, "save_file", 2)),
        (True, True, (writer, "save_file", 2)),
        (True, True, (Path, "rename", 3)),
    ],
)
def test_a_run_clears_what_a_killed_one_left(source, tmp_path, existed, exists, moment):
    out = tmp_path / "out"
    if existed:
        out.mkdir()
    killed(*moment, lambda: write(source, out, "mxfp4"))
    assert not (out / "config.json").exists()
    if exists:
        out.mkdir(exist_ok=True)
    assert_whole(write(source, out, "fp8"), source)


def test_a_users_file_beside_a_killed_runs_is_kept(source, tmp_path):
    killed(Path, "rename", 3, lambda: write(source, tmp_path, "fp8"))
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(FileExistsError, match="holds notes"):
        write(source, tmp_path, "fp8")
    assert tree(tmp_path) == {"notes"}


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_run_is_refused_at_once(source, tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()

    def meanwhile(parts):
        yield parts[0]
        with pytest.raises(FileExistsError, match="being written by another run"):
            write(source, out, "mxfp4")
        yield from parts[1:]

    assert_whole(write(source, out, "fp8", track=meanwhile), source)


@pytest.mark.parametrize("function", ["fsync", "rename"])
def test_a_full_disk_leaves_the_folder_empty(source, tmp_path, monkeypatch, function):
    real, count = getattr(os, function), iter(range(99))

    def failing(*given):
        if next(count) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(*given)

    monkeypatch.setattr(os, function, failing)
    with pytest.raises(OSError, match="No space left"):
        write(source, tmp_path, "fp8")
    assert tree(tmp_path) == set()


def test_the_sources_own_name_for_its_weights_is_dropped(source, tmp_path):
    model = edited(source, tmp_path / "model", {"transformers_weights": "model.safetensors"})
    out = write(model, tmp_path / "out", "fp8")
    assert "transformers_weights" not in json.loads((out / "config.json").read_text())


def test_a_result_keeps_the_old_files_mode_owner_and_names(tmp_path):
    path, link, twin = (tmp_path / name for name in ("times.json", "link", "twin"))
    path.write_text("older")
    path.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    link.symlink_to(path)
    before = path.stat()
    write_whole(link, b"newer")
    assert (path.read_text(), mode(path), link.is_symlink()) == ("newer", 0o600, True)
    assert (path.stat().st_uid, path.stat().st_gid) == (before.st_uid, before.st_gid)
    twin.hardlink_to(path)
    write_whole(path, b"newest")
    assert twin.read_text() == "newest"
    assert tree(tmp_path) == {"times.json", "link", "twin"}


def test_a_result_keeps_its_acl_and_gains_none(tmp_path):
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # User 1234 may read.
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    shared, private = tmp_path / "shared", tmp_path / "private"
    for path in (shared, private):
        path.touch(0o640)
    try:
        os.setxattr(shared, ACL, acl)
    except OSError:
        pytest.skip("needs a file system with ACLs")
    write_whole(shared, b"new")
    os.setxattr(tmp_path, "system.posix_acl_default", acl)
    write_whole(private, b"new")
    assert os.getxattr(shared, ACL) == acl
    assert ACL not in os.listxattr(private)


def test_a_killed_result_is_private_and_then_cleared(tmp_path):
    path = tmp_path / "times.json"
    path.write_text("older")
    path.chmod(0o600)
    killed(Path, "write_bytes", 1, lambda: write_whole(path, b"secret"))
    assert path.read_text() == "older"
    assert not any(mode(each) & 0o077 for each in tmp_path.iterdir())
    write_whole(path, b"newer")
    assert (tree(tmp_path), path.read_text()) == ({"times.json"}, "newer")


def test_results_that_are_written_at_once_do_not_mix(tmp_path):
    path, contents = tmp_path / ("n" * 255), [bytes([number]) * 100_000 for number in range(24)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda content: write_whole(path, content), contents))
    assert path.read_bytes() in contents
    assert tree(tmp_path) == {path.name}


def test_a_link_into_a_missing_folder_is_refused_before_the_work(cli, source, tmp_path):
    (tmp_path / "link").symlink_to("absent/tuning.json")
    status, out, err = cli("tune", source, "-t", 1, "-o", tmp_path / "link")
    assert (status, out) == (2, "")
    assert "expected a file in a folder that exists" in err
