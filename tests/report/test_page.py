"""The report in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import SMALLEST_OVERRIDES, SPCNET_OVERRIDES, make_dataset, train_tiny, write_file

import dgseg

CHROMIUM = shutil.which("chromium")
CLASSES = ["<script>document.title='hit'</script>", '"><img src=x onerror=alert(1)>', "=1+1 {{ 7*7 }} $x^$"]
FILENAME, DIRECTORY_NAME = "<img src=y>&amp;\"'", "<b id=bold>real"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on the PATH")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A report of two runs, with every section, and with markup in every user-supplied name."""
    root = tmp_path_factory.mktemp("page")
    sim, held_out, real = (
        make_dataset(root / name, 3, seed)
        for seed, name in enumerate(("<i id=it>sim", "held-out", DIRECTORY_NAME))
    )
    for directory in (sim, held_out, real):
        write_file(directory / "classes.txt", "\n".join(CLASSES))
    for part in ("images", "labels"):
        (real / part / "0.png").rename(real / part / f"{FILENAME}.png")
    runs = [root / "<u id=run>", root / "plain"]
    overrides = (
        SMALLEST_OVERRIDES
        | SPCNET_OVERRIDES
        | {"members.presets": [1, 4], "description": "</pre><hr id=rule>"}
    )
    train_tiny(sim, runs[0], overrides, dev=real, held_out=held_out)
    train_tiny(sim, runs[1], SMALLEST_OVERRIDES, eval=real)
    dgseg.sweep(runs[0], real, images=1)
    return dgseg.write_report(runs, root / "report.html")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def page(browser, report):
    """The report with all <details> open. Any request, console message or dialog fails the test."""
    page, events = browser.new_page(offline=True), []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.goto(report.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    yield page
    page.close()
    assert events == [report.as_uri()]


def test_page_has_all_sections_and_images(page):
    sections = page.locator("section").evaluate_all("all => all.map(element => '#' + element.id)")
    assert page.locator("nav a").evaluate_all("all => all.map(element => element.hash)") == sections
    assert len(sections) == 8
    widths = page.locator("img").evaluate_all("all => all.map(element => element.naturalWidth)")
    assert len(widths) > 40 and min(widths) > 0


def test_slider_moves_from_image_to_errors(page):
    figure = page.locator(".example").first
    stage, slider = figure.locator(".stage"), figure.locator("input")

    def get_visible_layers():
        """The topmost layer at a quarter and at three quarters of the width."""
        stage.scroll_into_view_if_needed()
        return stage.evaluate("""stage => [0.25, 0.75].map(fraction => {
            const box = stage.getBoundingClientRect();
            const hit = document.elementFromPoint(box.x + fraction * box.width, box.y + box.height / 2);
            return hit.closest(".layer")?.querySelector("img").alt ?? "image";
        })""")

    assert get_visible_layers() == ["ground truth", "prediction"]
    slider.hover()
    page.mouse.down()
    page.mouse.move(2000, slider.bounding_box()["y"])
    page.mouse.up()
    assert get_visible_layers() == ["errors"] * 2
    slider.press("Home")
    assert get_visible_layers() == ["image"] * 2
    figure.get_by_role("button", name="ground truth").click()
    assert get_visible_layers() == ["ground truth"] * 2


def test_page_escapes_user_names(page):
    text = page.inner_text("body")
    assert all(
        name in text
        for name in (*CLASSES, FILENAME, DIRECTORY_NAME, "<i id=it>sim", "<u id=run>", "<hr id=rule>")
    )
    assert page.locator("#bold, #it, #run, #rule, img:not([src^='data:'])").count() == 0
    assert page.locator("script").count() == 1
    assert page.title() == "<u id=run>, plain · dgseg"


def test_page_fits_phone_width(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
