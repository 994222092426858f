"""Access control, error responses and start-up, on a minimal application."""

import errno
from http import HTTPStatus

import httpx2
import pytest

from dgseg.errors import DgsegError
from dgseg.web.access import AccessGuard
from dgseg.web.redaction import redact_paths
from dgseg.web.server import create_app, open_listener, serve_app


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The guard, and a client for its origin."""
    app, directory = create_app({KeyError: HTTPStatus.NOT_FOUND}, 100), tmp_path_factory.mktemp("private")
    errors = {
        "input": DgsegError(f"{directory}/a.png is corrupt."),
        "disk": OSError(errno.ENOSPC, "No space left on device", str(directory)),
        "key": KeyError("a"),
    }

    @app.post("/sum")
    def add_numbers(numbers: list[int]):
        return sum(numbers)

    @app.get("/errors/{name}")
    def raise_error(name: str):
        raise errors[name]

    guard = AccessGuard(app)
    with (
        open_listener(0, 0) as listener,
        serve_app(guard, listener) as origin,
        httpx2.Client(base_url=origin, trust_env=False) as client,
    ):
        yield guard, client


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test"}, 403),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
    ],
)
def test_guard_checks_host_and_origin(guarded, headers, expected_status):
    guard, client = guarded
    response = client.post(f"/{guard.token}/sum", json=[1, 2], headers=headers)
    assert response.status_code == expected_status
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")


@pytest.mark.parametrize("path", ["/", "/sum", "/wrong/sum", "/é/sum", "/{token}x/sum", "//{token}/sum"])
def test_guard_rejects_wrong_token(guarded, path):
    guard, client = guarded
    response = client.post(f"{client.base_url}".rstrip("/") + path.format(token=guard.token), json=[1])
    assert response.status_code == 403 and guard.token not in response.text


def test_guard_redirects_launch_token_once(guarded):
    guard, client = guarded
    path = f"/{guard.create_launch_token()}/"
    assert client.get(path).headers["Location"] == f"/{guard.token}/"
    assert client.get(path).status_code == 403


@pytest.mark.parametrize(
    ("name", "expected_status", "expected_message"),
    [("input", 400, "a.png is corrupt."), ("disk", 500, "No space left on device."), ("key", 404, "'a'")],
)
def test_app_reports_errors_without_paths(guarded, name, expected_status, expected_message):
    guard, client = guarded
    response = client.get(f"/{guard.token}/errors/{name}")
    assert (response.status_code, response.json()) == (expected_status, {"error": expected_message})


def test_app_rejects_invalid_and_oversized_bodies(guarded):
    guard, client = guarded
    response = client.post(f"/{guard.token}/sum", json=[1, "a"])
    assert response.status_code == 400 and response.json()["error"].startswith("body.1: ")
    assert client.post(f"/{guard.token}/sum", json=[1] * 100).status_code == 413
    assert client.get(f"/{guard.token}/docs").status_code == 404


def test_open_listener_falls_back_only_from_default_port():
    with open_listener(0, 0) as first:
        host, port = first.getsockname()
        assert host == "127.0.0.1"
        with open_listener(None, port) as second:
            assert second.getsockname()[1] != port
        with pytest.raises(DgsegError, match=f"Cannot listen on port {port}: .*'port'"):
            open_listener(port, 0)


def test_redact_paths_keeps_file_names_and_other_text(tmp_path):
    (directory := tmp_path / "Ann's photos").mkdir()
    text = f"Cannot copy {directory}/a b.png to '{tmp_path}/new/c.png': 1/2 of facebook/sam and/or / fails."
    assert redact_paths(text) == "Cannot copy a b.png to 'new/c.png': 1/2 of facebook/sam and/or / fails."
