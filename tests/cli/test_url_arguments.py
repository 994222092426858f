"""The credentials in a URL argument are never printed or stored."""

import socket
import traceback
from pathlib import Path

import pytest
from support import make_model, run_cli

import dgseg
from dgseg import DgsegError
from dgseg.modelfile.storage import save_model

# A password as users type it, without percent-encoding. The path holds a stream key.
URL_TEMPLATE = "rtsp://user:secret1 @secret2\\#@127.0.0.1:{port}/secret3?token=secret4"
COMMANDS = [
    *("URL", "check URL", "check URL --json", "check coco=URL@val", "check DATA@URL", "info URL"),
    *("recipes URL", "recipes fast --set teacher=URL", "recipes fast --set URL", "average URL URL --out out"),
    *("pick MODEL URL --count 1 --out out", "pick MODEL DATA --count 1 --out out --skip URL"),
    *("adapt MODEL --unlabelled URL --out out", "adapt URL --source DATA --out out"),
    *("train fast --source URL --out out", "train fast --source DATA --out URL"),
    *("train fast --source DATA --eval URL --out out", "train fast --source DATA --teacher URL --out out"),
    "train fast --source DATA --set encoder.weights=URL --out out",
    *("compare fast --source URL --eval DATA --out out", "eval MODEL URL", "eval URL DATA", "score URL DATA"),
    *("score DATA URL", "sweep MODEL URL", "report URL DATA --out out.html", "bench MODEL URL"),
    *("export MODEL --out URL", "export MODEL --out out.onnx --int8 URL"),
    *("predict URL DATA --out out", "predict MODEL DATA --out URL", "predict MODEL DATA URL --out out"),
    *("predict MODEL DATA --seconds URL", "predict MODEL DATA --encoding=URL", "info MODEL URL"),
    "predict MODEL DATA --out out --device URL",
]


@pytest.fixture
def url():
    """The URL of a local socket. None of the tested calls may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield URL_TEMPLATE.format(port=server.getsockname()[1])
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    save_model(make_model(), path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return path


@pytest.mark.parametrize("command", COMMANDS)
def test_command_hides_url_credentials(command, url, model_file, source, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    arguments = [
        word.replace("MODEL", str(model_file)).replace("DATA", str(source)).replace("URL", url)
        for word in command.split()
    ]
    status = run_cli(*arguments)
    output = f"{status}{''.join(capfd.readouterr())}"
    assert status and "secret" not in output
    assert any(text in output for text in ("rtsp://***", "must be the only input", "Usage:"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "convert", [str, Path, lambda url: Path(url).absolute()], ids=["str", "path", "absolute"]
)
@pytest.mark.parametrize("call", ["load", "evaluate", "pick", "predict"])
def test_python_call_hides_url_credentials(call, convert, url, model_file, tmp_path):
    url = convert(url)
    calls = {
        "load": lambda: dgseg.load(url),
        "evaluate": lambda: dgseg.evaluate(model_file, url),
        "pick": lambda: dgseg.pick(model_file, url, tmp_path, count=1),
        "predict": lambda: dgseg.predict(model_file, Path(url), tmp_path),
    }
    with pytest.raises(DgsegError, match=r"rtsp://\*\*\* is a URL") as error:
        calls[call]()
    assert "secret" not in "".join(traceback.format_exception(error.value))


def test_error_redacts_only_urls_with_credentials():
    message = "See https://example.org/docs, C:\\data@val, 'rtmp://{}' and http://{}."
    error = DgsegError(message.format("user:p@ss@host/live", "host/video?token=1"))
    assert str(error) == message.format("***", "***")
