"""Fetching weights from a mock Hub on the loopback interface, and from a synthetic cache."""

import errno
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import ModelCard, constants
from support import have_same_weights, make_model, run_cli, snapshot_files, write_file

import dgseg
from dgseg import DgsegError
from dgseg.modelfile.hub import WEIGHT_FILES, fetch_file, fetch_optional_file
from dgseg.modelfile.pretrained import load_pretrained
from dgseg.modelfile.records import TrainingRecord
from dgseg.modelfile.storage import save_model
from dgseg.models.settings import EncoderSettings
from dgseg.report.model_card import render_model_card

COMMIT = "1" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    directory = None
    """The directory that is served as the repository owner/shared."""

    def read_content(self):
        _, _, repository, *_, name = self.path.split("/")
        if repository == "shared" and (self.directory / name).is_file():
            return (self.directory / name).read_bytes()
        return b"weights" if name == f"{repository}.bin" else b""

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        status, code = {"gated": (401, "GatedRepo"), "private": (401, "RepoNotFound")}.get(
            self.path.split("/")[2], (200, "") if self.read_content() else (404, "EntryNotFound")
        )
        self.send_response(status)
        for header in {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": '"a"'}.items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(self.read_content())))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.read_content())

    def log_message(self, *_):
        pass


@pytest.fixture
def use_hub_port(monkeypatch, tmp_path):
    def use_port(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail(f"waited {seconds} s to try again"))
    return use_port


@pytest.fixture
def hub(use_hub_port):
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        use_hub_port(server.server_port)
        yield server
        server.shutdown()


def test_fetch_file_uses_cache_without_retries_when_offline(hub, use_hub_port):
    online = fetch_file("owner/pytorch_model", WEIGHT_FILES, "")
    assert (online.name, online.read_text()) == ("pytorch_model.bin", "weights")
    assert fetch_optional_file("owner/pytorch_model", "preprocessor_config.json", "") is None
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        use_hub_port(closed_port.getsockname()[1])
        assert fetch_file("owner/pytorch_model", WEIGHT_FILES, "") == online
        assert fetch_optional_file("owner/pytorch_model", "preprocessor_config.json", "") is None


def test_fetch_file_uses_cache_written_by_other_programs(use_hub_port, tmp_path):
    write_file(tmp_path / "models--owner--old/refs/main", COMMIT)
    cached = write_file(tmp_path / f"models--owner--old/snapshots/{COMMIT}/pytorch_model.bin", "weights")
    assert fetch_file("owner/old", WEIGHT_FILES, "") == cached
    with pytest.raises(DgsegError, match="HF_HUB_OFFLINE is set"):
        fetch_file("owner/other", WEIGHT_FILES, "")


@pytest.mark.parametrize("offline_mode", [True, False])
def test_load_opens_cached_export_without_connection(use_hub_port, tmp_path, monkeypatch, offline_mode):
    write_file(tmp_path / "models--owner--cached/refs/main", COMMIT)
    save_model(model := make_model("test_resnet"), tmp_path / "model.safetensors")
    snapshot_directory = tmp_path / f"models--owner--cached/snapshots/{COMMIT}"
    dgseg.export(tmp_path / "model.safetensors", snapshot_directory, format="hub")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        use_hub_port(closed_port.getsockname()[1])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_mode)
        loaded = dgseg.load("owner/cached", "cpu")
    torch.testing.assert_close(loaded.network.state_dict(), model.network.state_dict(), rtol=0, atol=0)


def test_download_sends_no_telemetry_and_restores_setting(hub):
    fetch_file("owner/pytorch_model", WEIGHT_FILES, "")
    with pytest.raises(DgsegError, match=r"timm/test_resnet\S* has no"):
        load_pretrained(EncoderSettings(name="test_resnet"), seed=0)
    assert any(path.startswith("/timm/") for path, _ in hub.requests)
    for path, user_agent in hub.requests:
        assert "/resolve/" in path
        assert {field.split("/")[0] for field in user_agent.split("; ")} == {"unknown", "hf_hub", "python"}
    assert constants.HF_HUB_DISABLE_TELEMETRY is False


@pytest.mark.parametrize("export_format", ["hub", "transformers"])
def test_export_keeps_previous_files_when_disk_is_full(tmp_path, monkeypatch, export_format):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    old_model, new_model = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    save_model(make_model(), old_model)
    save_model(make_model(classes=["water", "boat"]), new_model)
    dgseg.export(old_model, output_directory := tmp_path / "export", format=export_format)
    previous_files = snapshot_files(output_directory)
    monkeypatch.setattr("dgseg.modelfile.tensors.save_file", fail_write)
    with pytest.raises(OSError, match="No space left"):
        dgseg.export(new_model, output_directory, format=export_format)
    assert snapshot_files(output_directory) == previous_files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", r"is gated.*huggingface\.co/owner/gated.*hf auth login"),
        ("owner/private", "nor public.*hf auth login"),
        ("owner/empty", r"has no model\.safetensors or pytorch_model\.bin"),
        ("owner/no such name", "Check the name"),
    ],
)
def test_fetch_file_error_names_cause(hub, name, message):
    with pytest.raises(DgsegError, match=f"{message}.*Hint"):
        fetch_file(name, WEIGHT_FILES, "Hint.")


def test_hub_export_loads_by_hub_name(hub, revt_run, source, target, tmp_path, monkeypatch):
    directory = tmp_path / "shared"
    monkeypatch.setattr(MockHubHandler, "directory", directory)
    assert run_cli("export", revt_run, "--format", "hub", "--out", directory) == 0
    assert sorted(path.name for path in directory.iterdir()) == ["README.md", "model.safetensors"]
    model_card, (result,) = (
        ModelCard.load(directory / "README.md"),
        dgseg.evaluate("owner/shared", target)["results"],
    )
    assert model_card.data.pipeline_tag == "image-segmentation"
    assert f"| target | 3 | mIoU | {result['miou']:.1f} |" in model_card.text
    assert "source: 12 labelled images" in model_card.text and "| 2 | bar |" in model_card.text
    assert not any(str(source.parent).encode() in path.read_bytes() for path in directory.iterdir())
    assert dgseg.info("owner/shared") == dgseg.info(revt_run)
    average = dgseg.average(["owner/shared", revt_run], tmp_path / "average.safetensors")
    assert have_same_weights(average, revt_run / "model.safetensors")
    dgseg.adapt("owner/shared", tmp_path / "adapted", source=source, steps=1)
    dgseg.export(revt_run, directory, format="hub")
    write_file(directory / "README.md", "text that the user wrote")
    with pytest.raises(DgsegError, match="did not write"):
        dgseg.export(revt_run, directory, format="hub")


def test_model_card_escapes_names_and_states_licence():
    model = make_model("test_resnet", classes=["<img src=x>", "a|b", "![c](d)"])
    recipe = dgseg.Recipe.named("fast").resolve_auto_defaults().model_dump(mode="json")
    config = model.config.with_provenance(details=TrainingRecord(recipe=recipe, sources=[]))
    model_card = render_model_card(type(model)(model.network, config), [])
    assert (
        r"| \<img src=x\> |" in model_card and r"| a\|b |" in model_card and r"| \!\[c\](d) |" in model_card
    )
    assert "licence is apache-2.0" in model_card


def test_recipe_name_as_model_error_explains_training():
    assert "A recipe has no weights until it is trained" in run_cli("info", "fast")


def test_explicit_path_is_not_looked_up_on_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "does not exist" in run_cli("info", "./runs/fast")
