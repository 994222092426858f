"""The labelling page in headless Chromium. What the user does is compared with the stored labels."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import write_file

from dgseg.labelling.records import SaveError, TestScores

CHROMIUM = shutil.which("chromium")
HEIGHT, WIDTH = 48, 64
MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def shared_page():
    """The tests share one tab, because a new renderer process costs more than a test."""
    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        yield browser.new_context(has_touch=True, reduced_motion="reduce").new_page()


class Tab:
    """Positions are (x, y) in image pixels."""

    def __init__(self, page):
        self.page, self.press = page, page.keyboard.press

    @property
    def image_id(self):
        return self.page.evaluate("decodeURIComponent(location.hash.slice(1))")

    def to_screen(self, x, y):
        box = self.page.locator("#photo img").bounding_box()
        return box["x"] + x * box["width"] / WIDTH, box["y"] + y * box["height"] / HEIGHT

    def click(self, x, y, **options):
        self.page.mouse.click(*self.to_screen(x, y), **options)

    def drag(self, start, end):
        self.page.mouse.move(*self.to_screen(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen(*end))
        self.page.mouse.up()

    def paint_rectangle(self, left, top, right, bottom, class_key):
        self.press("p")
        for corner in [(left, top), (right, top), (right, bottom), (left, bottom)]:
            self.click(*corner)
        self.press(class_key)

    def hold_responses(self, url_pattern):
        """Withhold the responses to matching requests from the page's scripts, until `release_responses`."""
        self.page.evaluate(
            """(pattern) => {
                const [send, { promise, resolve }] = [window.fetch, Promise.withResolvers()];
                window.releaseResponses = resolve;
                window.fetch = (url, options) => send(url, options).then(
                    (response) => (url.match(pattern) ? promise.then(() => response) : response),
                );
            }""",
            url_pattern,
        )

    def release_responses(self):
        self.page.evaluate("releaseResponses()")

    def expect_text(self, selector, text):
        expect(self.page.locator(selector).first).to_contain_text(text)

    def read_overlay_pixel(self, x, y):
        return self.page.locator("#overlay").evaluate(
            """(canvas, [x, y]) => {
                const { left, top } = canvas.getBoundingClientRect();
                const copy = new OffscreenCanvas(1, 1).getContext("2d");
                copy.drawImage(canvas, Math.round(left - x), Math.round(top - y));
                return [...copy.getImageData(0, 0, 1, 1).data];
            }""",
            list(self.to_screen(x, y)),
        )


@pytest.fixture
def open_tab(shared_page):
    """A script error, a CSP violation or an alert fails the test."""
    context, problems = shared_page.context, []
    listeners = {
        "weberror": lambda event: problems.append(event.error),
        "console": lambda message: "Failed to load" in message.text or problems.append(message.text),
        "dialog": lambda dialog: problems.append(dialog) if dialog.type == "alert" else dialog.accept(),
    }
    for event_name, listener in listeners.items():
        context.on(event_name, listener)

    def open_url(url, is_welcome_kept=False, page=shared_page, size=(1210, 480)):
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.goto(url)
        page.locator("#photo img").wait_for()
        if not is_welcome_kept:
            page.keyboard.press("Escape")
        return Tab(page)

    yield open_url
    for page in context.pages[1:]:
        page.close()
    for event_name, listener in listeners.items():
        context.remove_listener(event_name, listener)
    assert problems == []


@pytest.fixture
def wait_for_labels(unstarted_server, wait_until):
    def wait(image_id, *rectangles):
        """Each rectangle is (left, top, right, bottom, class index)."""
        expected = np.full((HEIGHT, WIDTH), 255)
        for left, top, right, bottom, class_index in rectangles:
            expected[top:bottom, left:right] = class_index
        wait_until(lambda: np.array_equal(unstarted_server.read_labels(image_id), expected))

    return wait


def test_select_tool_previews_cycles_excludes_and_undoes(server, open_tab, wait_for_labels):
    tab = open_tab(server.url)
    tab.expect_text("#sam-status", "Ready")
    tab.click(30.5, 20.5)
    tab.expect_text("#proposals", "SAM 2")
    assert tab.read_overlay_pixel(28, 18)[3] == 160 and (server.read_labels(tab.image_id) == 255).all()
    tab.press("Tab")
    tab.press("2")
    wait_for_labels(tab.image_id, (22, 12, 39, 29, 1))

    tab.click(10.5, 10.5)
    tab.click(13.5, 10.5, button="right")
    tab.press("3")  # before the proposal has arrived
    wait_for_labels(tab.image_id, (22, 12, 39, 29, 1), (6, 6, 13, 15, 2))
    tab.expect_text("#save-status", "Saved")
    tab.press("Control+z")
    wait_for_labels(tab.image_id, (22, 12, 39, 29, 1))
    tab.page.get_by_label("Redo").click()
    wait_for_labels(tab.image_id, (22, 12, 39, 29, 1), (6, 6, 13, 15, 2))


def test_undo_and_redo_do_not_depend_on_polled_state(server, open_tab, wait_for_labels):
    tab = open_tab(server.url)
    tab.hold_responses("status|labels")
    tab.paint_rectangle(4, 4, 20, 12, "2")
    tab.paint_rectangle(30, 4, 40, 12, "3")
    wait_for_labels(tab.image_id, (4, 4, 20, 12, 1), (30, 4, 40, 12, 2))
    tab.expect_text("#save-status", "Saved")
    tab.press("Control+z")
    wait_for_labels(tab.image_id, (4, 4, 20, 12, 1))
    tab.page.get_by_label("Redo").click(force=True)
    wait_for_labels(tab.image_id, (4, 4, 20, 12, 1), (30, 4, 40, 12, 2))


def test_input_keeps_its_order_while_responses_are_pending(server, open_tab, wait_for_labels, wait_until):
    first_id, second_id, *_ = server.project.image_ids
    tab = open_tab(f"{server.url}#{first_id}")
    wait_until(lambda: server.project.get_status(first_id).is_embedding_ready)
    tab.hold_responses("api")
    tab.click(30.5, 20.5)
    tab.press("Tab")
    tab.press("2")
    tab.expect_text("#save-status", "Saving")
    tab.click(10.5, 10.5)
    tab.press("3")
    tab.click(50.5, 10.5)
    tab.press("3")
    tab.press("Control+z")
    tab.page.keyboard.type("cbat\nrcat\n")
    tab.paint_rectangle(20, 25, 30, 40, "Enter")
    tab.page.keyboard.type("ttt")
    tab.press("ArrowRight")
    tab.page.keyboard.type("tt")
    tab.release_responses()
    tab.expect_text("#save-status", "Saved")
    wait_for_labels(first_id, (22, 12, 39, 29, 1), (6, 6, 15, 15, 2), (20, 25, 30, 40, 3))
    assert server.project.classes[3] == "cat" and tab.image_id == second_id
    assert [info.id for info in server.project.list_images() if info.is_test] == [first_id]


def test_accept_is_applied_once_and_undone_in_the_same_image(server, open_tab, wait_for_labels):
    tab = open_tab(server.url)
    image_id = tab.image_id
    expect(tab.page.get_by_role("button", name="Accept")).to_be_enabled()
    tab.hold_responses("edits")
    tab.page.keyboard.type("aa")
    tab.press("Control+z")
    tab.expect_text("#save-status", "Saving")
    tab.release_responses()
    tab.expect_text("#save-status", "Saved")
    wait_for_labels(image_id)
    assert server.project.get_history_depth(image_id) == (0, 1) and tab.image_id == image_id


def test_navigation_waits_for_pending_suggestion(server, open_tab, monkeypatch):
    image_ids = server.project.image_ids
    tab = open_tab(f"{server.url}#{image_ids[0]}")
    monkeypatch.setattr(server.project, "suggest_image", lambda _excluded_ids: image_ids[3])
    tab.hold_responses("suggestion")
    tab.press("n")
    tab.press("ArrowLeft")
    tab.release_responses()
    tab.expect_text("#image-position", "3 of 4")


def test_manual_tools_work_while_sam_is_loading(unstarted_server, open_tab, wait_for_labels):
    pixels = np.full((HEIGHT, WIDTH, 3), 200, np.uint8)
    pixels[40] = 20
    write_file(unstarted_server.images_directory / "0.png", pixels)
    unstarted_server.region_model.is_released.clear()
    server = unstarted_server.start()
    image_id = server.project.image_ids[0]
    tab = open_tab(f"{server.url}#{image_id}")

    tab.paint_rectangle(4, 4, 20, 12, "2")
    tab.press("e")
    for _ in range(12):
        tab.press("[")
    tab.drag((4.5, 6.5), (30.5, 6.5))
    tab.press("b")
    tab.press("3")
    tab.drag((40.5, 2.5), (40.5, 9.5))
    tab.press("l")
    tab.press("w")
    tab.click(5.5, 40.5)
    tab.click(50.5, 40.5)
    tab.press("Enter")
    wait_for_labels(image_id, (4, 4, 20, 12, 1), (4, 6, 20, 7, 255), (40, 2, 41, 10, 2), (5, 40, 51, 41, 2))

    tab.press("s")
    tab.click(30.5, 20.5)
    tab.expect_text("#hint", "is preparing this image")
    server.region_model.is_released.set()
    tab.expect_text("#proposals", "SAM 1")


def test_accept_completes_image_and_opens_next(server, open_tab):
    tab = open_tab(server.url)
    image_id = tab.image_id
    tab.page.get_by_role("button", name="Accept").click()
    tab.expect_text("#accuracy-value", "100%")
    tab.expect_text("#image-counts", "1 of 4 done")
    expect(tab.page).not_to_have_url(f"{server.url}#{image_id}")
    assert server.project.read_labels(image_id).is_accepted.all()
    tab.page.locator("#toast-action").dispatch_event("click")  # the toast may have timed out
    tab.expect_text("#image-counts", "0 of 4 done")

    tab.press("t")
    tab.expect_text("#test-text", "In the test set")
    tab.page.get_by_role("button", name="Test", exact=True).click()
    expect(tab.page.locator(".thumbnail")).to_have_count(1)
    assert server.project.get_image_info(image_id).is_test


def test_failed_save_is_shown_and_survives_reload(server, open_tab, wait_for_labels, monkeypatch):
    def fail_to_save(*_arguments):
        raise SaveError("The disk is full.")

    tab = open_tab(server.url)
    with monkeypatch.context() as patch:
        patch.setattr(server.project, "assign_class", fail_to_save)
        tab.paint_rectangle(4, 4, 20, 12, "2")
        tab.expect_text("#save-error", "1 edit not saved. The disk is full.")
        tab.paint_rectangle(10, 8, 30, 20, "3")
        tab.page.reload()
        tab.expect_text("#save-error", "2 edits not saved")
        tab.expect_text("#save-status", "Not saved")
    tab.page.get_by_role("button", name="Retry").click()
    tab.expect_text("#save-status", "Saved")
    wait_for_labels(tab.image_id, (4, 4, 20, 12, 1), (10, 8, 30, 20, 2))


def test_unsaved_edit_survives_server_restart(server, open_tab, wait_for_labels):
    tab = open_tab(server.url)
    image_id = tab.image_id
    server.stop()
    tab.paint_rectangle(4, 4, 20, 12, "2")
    tab.expect_text("#save-error", "1 edit not saved. The server does not respond.")
    tab = open_tab(server.start().url)
    tab.expect_text("#save-error", "before dgseg label was restarted")
    tab.press("Control+s")
    wait_for_labels(image_id, (4, 4, 20, 12, 1))


def test_two_tabs_merge_their_edits(server, open_tab, wait_for_labels, wait_until):
    first = open_tab(server.url)
    second = open_tab(first.page.url, page=first.page.context.new_page())
    first.press("m")
    first.paint_rectangle(4, 4, 20, 12, "2")
    second.paint_rectangle(30, 4, 40, 12, "3")
    wait_for_labels(first.image_id, (4, 4, 20, 12, 1), (30, 4, 40, 12, 2))
    expected_pixel = pytest.approx([*server.project.colours[2], 0.55 * 255], abs=2)
    wait_until(lambda: first.read_overlay_pixel(35, 8) == expected_pixel, interval_seconds=0.2)


def test_new_project_asks_for_classes_and_names_stay_text(unstarted_server, open_tab, wait_until):
    (unstarted_server.images_directory / "0.png").rename(unstarted_server.images_directory / f"{MARKUP}.png")
    (unstarted_server.images_directory / "1.png").write_text("not an image")
    server = unstarted_server.start(model=None, sam=None)
    tab = open_tab(server.url, is_welcome_kept=True)
    tab.page.get_by_label("Your classes").fill(f"ground, {MARKUP}")
    tab.press("Enter")
    expect(tab.page.locator("#welcome-dialog")).to_be_hidden()
    tab.press("c")
    tab.page.keyboard.type("bat\n")
    tab.expect_text("#class-list .active", "bat")
    tab.press("r")
    tab.page.keyboard.type("bar\n")
    tab.page.get_by_label("Colour").first.fill("#010203")
    expect(tab.page.locator("#class-list .name")).to_have_text(["ground", MARKUP, "bar"])
    wait_until(lambda: server.project.colours[0] == (1, 2, 3))
    tab.page.get_by_title(f"{MARKUP}.png").click()
    tab.expect_text("#image-name", f"{MARKUP}.png")
    tab.expect_text("#image-list", "Unreadable")
    tab.expect_text("#sam-status", "Unavailable")
    assert tab.page.locator("img[src=x]").count() == 0


def test_touch_pinches_without_painting_and_taps_to_paint(server, open_tab, wait_until):
    tab = open_tab(server.url, size=(768, 700))
    tab.page.get_by_label("Brush", exact=True).tap()
    width = tab.page.locator("#photo img").bounding_box()["width"]
    devtools, (x, y) = tab.page.context.new_cdp_session(tab.page), tab.to_screen(32, 24)
    for event_type, offsets in [("touchStart", (-40, 40)), ("touchMove", (-80, 80)), ("touchEnd", ())]:
        points = [{"id": index, "x": x + offset, "y": y} for index, offset in enumerate(offsets)]
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    wait_until(
        lambda: tab.page.locator("#photo img").bounding_box()["width"] == pytest.approx(2 * width, 0.01)
    )
    tab.page.touchscreen.tap(*tab.to_screen(30, 20))
    rows, columns = np.indices((HEIGHT, WIDTH)) + 0.5
    expected = np.where(np.hypot(columns - 30, rows - 20) < 8, 0, 255)
    wait_until(lambda: np.array_equal(server.read_labels(tab.image_id), expected))
    assert tab.page.evaluate("document.body.scrollWidth") == 768


def test_image_list_renders_only_visible_rows(unstarted_server, open_tab):
    for index in range(300):
        (unstarted_server.images_directory / f"copy{index:03}.png").hardlink_to(
            unstarted_server.images_directory / "0.png"
        )
    tab = open_tab(unstarted_server.start(model=None, sam=None).url)
    tab.page.locator("#image-scroller").evaluate("element => element.scrollTo(0, element.scrollHeight)")
    tab.page.locator(".thumbnail", has_text="copy299").click()
    tab.expect_text("#image-position", "304 of 304")
    tab.press("ArrowLeft")
    tab.expect_text("#image-name", "copy298.png")
    assert tab.page.locator(".thumbnail").count() <= 12


def test_training_dialog_cancels_and_shows_result(server, open_tab, monkeypatch):
    server.project.assign_class(server.project.image_ids[0], np.ones((HEIGHT, WIDTH), bool), "box")
    tab = open_tab(server.url)
    tab.press("g")
    tab.page.get_by_label("Steps").fill("1000")
    tab.press("Enter")
    tab.expect_text("#training-count", "1 of 4")
    tab.page.get_by_role("button", name="Cancel training").click()
    tab.page.get_by_label("Steps").fill("2")
    scores = TestScores("run", "mIoU", 6, 71.23, (68.0, 74.5), 6.04, (-0.5, 9.0))
    monkeypatch.setattr(server.project, "get_test_scores", lambda: scores)
    tab.press("Enter")
    tab.expect_text("#commands code", f"runs/1 '{server.images_directory}' --out predictions")
    expect(tab.page.locator("#test-scores > div > *")).to_have_text(
        [
            *("mIoU on 6 test images", "71.2", "95% interval 68.0 to 74.5"),
            *("Gain over the starting model", "+6.0", "95% interval -0.5 to +9.0"),
        ]
    )
