"""Loading by a Hub id, from a stand-in for the Hub on loopback that records what it serves."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import turnout
from models.support import LAYER, assert_close, block_of, edited, run, stock_case

MODEL = "someone/small-moe"
COMMIT = "ab" * 20


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        file = self.server.folder / rest.partition("/")[2]
        found = repository == MODEL and file.is_file()
        content = file.read_bytes() if found else b""
        tag = hashlib.sha1(content).hexdigest()
        if requested := self.headers.get("Range"):
            first, last = map(int, requested.removeprefix("bytes=").split("-"))
            content = content[first : last + 1]
        elif found and self.command == "GET":
            self.server.downloads.add(file.name)
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if repository == MODEL else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{tag}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        if not self.path.startswith(f"/api/models/{MODEL}/tree/"):
            self.wfile.write(self.do_HEAD())
            return
        files = [path for path in self.server.folder.rglob("*") if path.is_file()]
        names = (path.relative_to(self.server.folder).as_posix() for path in files)
        content = json.dumps([{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names])
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    """Serves a model with a shard for each expert of each layer, and one for the rest."""
    folder = edited(saved("olmoe")[0], tmp_path / "served")
    tensors = load_file(folder / "model.safetensors")
    shards = {name: "rest" if "experts" not in name else "-".join(name.split(".")[2:6:3]) for name in tensors}
    shards = {name: f"{file}.safetensors" for name, file in shards.items()}
    for file in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloads = folder, set()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def shards_served(hub):
    return {file.removesuffix(".safetensors") for file in hub.downloads if file.endswith(".safetensors")}


def test_downloads_only_the_layers_shards_then_works_offline(hub, saved, monkeypatch):
    x, expected = stock_case(block_of(saved("olmoe")[1]))
    assert_close(run(turnout.load_layer(MODEL, LAYER), x), expected)
    assert shards_served(hub) == {"rest", *(f"1-{expert}" for expert in range(6))}

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_close(run(turnout.load_layer(MODEL, LAYER), x), expected)
    with pytest.raises(FileNotFoundError, match=r"0-0\.safetensors.*the Hub cannot be reached"):
        turnout.load_layer(MODEL, 0)


def test_a_rank_downloads_only_its_experts(hub):
    turnout.load_layer(MODEL, LAYER, ep=(1, 3))
    assert shards_served(hub) == {"rest", "1-2", "1-3"}


def test_meta_downloads_no_shard(hub):
    layer = turnout.load_layer(MODEL, LAYER, device="meta")
    assert layer.nbytes == 6 * 3 * 128 * 128 * torch.bfloat16.itemsize
    assert shards_served(hub) == set()


def test_quantize_fetches_subfolders_but_no_other_weights(hub, cli, tmp_path):
    for name in ("additional_chat_templates/tools.jinja", "original/other.safetensors", "pytorch_model.bin"):
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(name)
    assert cli("quantize", MODEL, tmp_path / "out", "--device", "cpu")[0] == 0
    template = tmp_path / "out/additional_chat_templates/tools.jinja"
    assert template.read_text() == "additional_chat_templates/tools.jinja"
    assert not template.is_symlink()
    assert not hub.downloads & {"other.safetensors", "pytorch_model.bin"}


@pytest.mark.filterwarnings("default:the Hub cannot be reached")
@pytest.mark.parametrize(("absent", "status"), [("logo.png", 0), ("chat_template.jinja", 2)])
def test_quantize_offline_names_what_the_cache_lacks(hub, cli, tmp_path, monkeypatch, absent, status):
    (hub.folder / absent).write_text(absent)
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    huggingface_hub.snapshot_download(MODEL, revision=COMMIT, ignore_patterns=absent)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    result = cli("quantize", MODEL, tmp_path / "out", "--device", "cpu")
    assert result[0] == status
    assert absent in result[2]
    assert (tmp_path / "out").exists() == (status == 0)


def test_unknown_id(hub):
    with pytest.raises(FileNotFoundError, match="'someone/else' is not a folder, and not a model on the Hub"):
        turnout.load_layer("someone/else", LAYER)
