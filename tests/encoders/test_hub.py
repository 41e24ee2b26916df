import hashlib
import importlib
import json
import shutil
import time

import pytest
import torch
from huggingface_hub import constants, errors, set_client_factory
from huggingface_hub.utils import _http
from safetensors.torch import load_file, save_file

from modalign.encoders import load_encoder
from modalign.errors import ModalignError
from tests.tiny_checkpoints import tiny_checkpoint

httpx = importlib.import_module(errors.HTTPError.__module__.partition(".")[0])  # Whichever the Hub uses.
NAME, COMMIT = "someone/tiny", "c" * 40


class FakeHub:
    """Answers the Hub client's requests in memory. `fault(request)` may answer, or raise, first."""

    def __init__(self):
        self.files = {path.name: path.read_bytes() for path in tiny_checkpoint("bert").iterdir()}
        self.files["pytorch_model.bin"] = self.files["modeling.py"] = b"never fetched"
        self.fault = lambda request: None
        self.paths = []

    def __call__(self, request):
        path = request.url.path
        self.paths.append(path)
        if response := self.fault(request):
            return response
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in self.files.items()
            ]
            return httpx.Response(200, json=listing)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": NAME, "sha": COMMIT, "siblings": siblings})
        content = self.files[path.rpartition("/")[2]]
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
        return httpx.Response(200, headers=headers, content=content)


def unplugged(request):
    raise httpx.ConnectError("Network is unreachable")


def refused_by_proxy(request):
    raise httpx.ProxyError("403 Forbidden")


def answer(status, code=""):
    return lambda request: httpx.Response(status, headers={"X-Error-Code": code})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake, factory = FakeHub(), _http._GLOBAL_CLIENT_FACTORY
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # Between the client's retries.
    set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(fake)))
    yield fake
    set_client_factory(factory)


def test_a_download_is_pinned_holds_no_code_and_then_needs_no_network(hub):
    first = load_encoder(NAME)
    assert first.cache_identity()["revision"] == COMMIT
    assert not [path for path in hub.paths if path.endswith((".bin", ".py"))]
    hub.paths.clear()
    for revision in (None, COMMIT):
        assert torch.equal(load_encoder(NAME, revision=revision).encode("a").values, first.encode("a").values)
    assert not hub.paths


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (unplugged, r"could not be fetched .*\(Network is unreachable\)"),
        (refused_by_proxy, "could not be fetched .*403 Forbidden"),
        (answer(503), "could not be fetched .*503"),
        (answer(404, "RepoNotFound"), "neither a folder nor a model"),
        (answer(404, "RevisionNotFound"), "has no revision"),
        (answer(403, "GatedRepo"), "is gated. Accept its terms"),
    ],
)
def test_a_failed_download_is_one_message(hub, fault, message):
    hub.fault = fault
    with pytest.raises(ModalignError, match=message) as raised:
        load_encoder(NAME)
    assert "\n" not in str(raised.value)


def test_an_unsuitable_model_is_refused_before_its_weights_are_downloaded(hub):
    with pytest.raises(ModalignError, match="encodes text"):
        load_encoder(NAME, "image")
    assert hub.paths and not [path for path in hub.paths if path.endswith(".safetensors")]


def test_a_mistyped_folder_asks_nothing_of_the_network(hub, tmp_path, capsys):
    with pytest.raises(ModalignError, match="neither a folder nor a model"):
        load_encoder(tmp_path / "absent")
    assert not hub.paths and "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json"])
def test_a_download_that_broke_off_is_refused_and_later_finished(hub, lost):
    def breaks_off(request):
        if request.method == "GET" and request.url.path.endswith(lost):
            raise httpx.ReadError("Connection reset")

    for hub.fault in (breaks_off, unplugged):
        with pytest.raises(ModalignError, match="could not be fetched"):
            load_encoder(NAME)
    hub.fault = lambda request: None
    assert load_encoder(NAME).encode("a dog").mask.all()


def test_a_copy_that_another_program_left_without_a_tokenizer_is_finished(hub):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors"):
        hf_hub_download(NAME, name)
    assert load_encoder(NAME).encode("a dog").mask.all()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint("bert"), tmp_path / "bert")


def change_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["bert.encoder.layer.1.output.dense.weight"]
    save_file(weights, folder / "less")
    (folder / "less").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_weight, "do not fit its config: 1 are missing"),
        (lambda folder: change_json(folder / "config.json", intermediate_size=40), "Cannot load"),
        (lambda folder: change_json(folder / "config.json", hidden_size="wide"), "Cannot load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "Cannot load"),
        (lambda folder: (folder / "config.json").unlink(), "Cannot load"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer files"),
    ],
)
def test_a_damaged_folder_is_an_error_never_random_weights(folder, damage, message):
    damage(folder)
    with pytest.raises(ModalignError, match=message):
        load_encoder(folder)


def test_a_changed_folder_has_another_revision(folder):
    revision = load_encoder(folder).cache_identity()["revision"]
    change_json(folder / "config.json", layer_norm_eps=1e-3)
    assert load_encoder(folder).cache_identity()["revision"] != revision
    with pytest.raises(ModalignError, match="have changed"):
        load_encoder(folder, revision=revision)


def test_a_folders_own_code_is_never_run(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    change_json(folder / "config.json", auto_map=auto_map, model_type="custom")
    with pytest.raises(ModalignError, match="never runs a checkpoint's own code"):
        load_encoder(folder)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_never_opened(folder, monkeypatch):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: pytest.fail("A pickle was opened."))
    with pytest.raises(ModalignError, match="reads safetensors weights"):
        load_encoder(folder)
