"""`dgseg label`, with its real training subprocess."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2
import pytest
from support import SMALLEST_OVERRIDES, run_cli, train_tiny

import dgseg
from dgseg.web import server


@pytest.fixture
def run_label(tmp_path, source, monkeypatch, capsys):
    """Run the command, call `use_page` with a client when it opens the browser, and then raise a signal."""
    monkeypatch.setattr(dgseg, "LabelProject", partial(dgseg.LabelProject, sam=None))

    def run(use_page, signal_number, *options):
        def browse(launch_url):
            try:
                url = capsys.readouterr().out
                assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/\n", url)
                with httpx2.Client(base_url=url.strip(), trust_env=False, timeout=60) as client:
                    assert client.get(launch_url, follow_redirects=True).url == url.strip() != launch_url
                    return use_page(client)
            finally:
                signal.raise_signal(signal_number)

        futures = []
        with ThreadPoolExecutor(1) as pool:
            monkeypatch.setattr(server, "open_browser", lambda url: futures.append(pool.submit(browse, url)))
            assert run_cli("label", source, "--out", tmp_path / "labels", "--port", 0, *options) == 0
        assert "Stopped." in capsys.readouterr().err
        return futures[0].result()

    return run


def test_label_command_serves_page_until_sigint(run_label):
    assert "<title>dgseg label</title>" in run_label(lambda client: client.get("").text, signal.SIGINT)


@pytest.mark.slow
def test_label_command_trains_and_sigterm_cancels_training(run_label, tmp_path, target, wait_until):
    def train_twice(client):
        def get_training_status():
            return client.get("api/status").json()["training"]

        for info in client.get("api/project").json()["images"][:5]:
            client.put(f"api/images/{info['id']}/split", json={"is_test": True}).raise_for_status()
        client.post("api/training", json={"steps": 2}).raise_for_status()
        wait_until(lambda: get_training_status()["state"] != "running", 180, interval_seconds=0.5)
        assert (get_training_status()["state"], get_training_status()["error"]) == ("finished", None)
        client.post("api/training", json={}).raise_for_status()
        return client.get("api/model").json()["test_scores"]

    train_tiny(target, tmp_path / "initial", SMALLEST_OVERRIDES, steps=1)
    scores = run_label(train_twice, signal.SIGTERM, "--model", tmp_path / "initial")
    assert scores["image_count"] == 5 and scores["interval"][0] <= scores["score"] <= scores["interval"][1]
    assert [path.name for path in (tmp_path / "labels" / "runs").iterdir()] == ["1"]


def test_label_command_rejects_busy_port_before_writing(tmp_path, source):
    with server.open_listener(0, 0) as listener:
        error = run_cli("label", source, "--out", tmp_path / "labels", "--port", listener.getsockname()[1])
    assert "Cannot listen on port" in error and "--port" in error and not (tmp_path / "labels").exists()
