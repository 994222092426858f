"""The server's two pages in headless Chromium, which can resolve no other host."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from dgseg.media.images import decode_image

CHROMIUM = shutil.which("chromium")
READ_CANVAS = "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"
TOKEN = "0123456789abcdef"


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no chromium on the PATH")
def test_pages_show_mask_and_docs_behind_token(start_server, png, expected, monkeypatch):
    monkeypatch.setenv("DGSEG_SERVE_TOKEN", TOKEN)
    client, errors = start_server(), []
    colours = [
        list(bytes.fromhex(text[1:])) for text in client.get("/info", auth=("", TOKEN)).json()["colours"]
    ]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        page = browser.new_page(http_credentials={"username": "a", "password": TOKEN})
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        page.goto(str(client.base_url))
        page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": png[:99]})
        expect(page.locator("#status")).to_contain_text("The image cannot be read")
        page.set_input_files("#file", {"name": "<b>.png", "mimeType": "image/png", "buffer": png})
        expect(page.locator("#file-name")).to_have_text("<b>.png")
        expect(page.locator("#trust")).to_have_text(f"{expected.trust:.2f}")
        page.locator("#opacity").fill("1")
        pixels = np.reshape(page.locator("#view").evaluate(READ_CANVAS), (48, 64, 4))
        assert np.array_equal(pixels[..., :3], np.array(colours)[expected.mask])
        with page.expect_download() as download:
            page.get_by_role("button", name="PNG").click()
        assert np.array_equal(decode_image(download.value.path().read_bytes()), expected.mask)
        page.get_by_role("link", name="API docs").click()
        expect(page.locator("#docs")).to_contain_text("/v1/predict")
    assert errors == []
