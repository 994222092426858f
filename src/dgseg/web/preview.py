"""Showing frames in a browser, as Motion JPEG on loopback. This needs no display, and works over SSH."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Condition, Thread

from dgseg.media.images import Pixels, encode_image


@contextmanager
def serve_preview() -> Iterator[tuple[str, Callable[[Pixels | None], None]]]:
    """Yield a URL that other local users cannot guess, and a function that shows an H×W×3 RGB frame."""
    path, condition = f"/{secrets.token_urlsafe(12)}", Condition()
    frame: Pixels | None = None
    is_closed = False

    def show_frame(new_frame: Pixels | None) -> None:
        nonlocal frame, is_closed
        with condition:
            frame, is_closed = new_frame, new_frame is None
            condition.notify_all()

    class PreviewHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != path:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            sent_frame = None
            with suppress(OSError):  # the page was closed
                while (sent_frame := self._wait_for_new_frame(sent_frame)) is not None:
                    jpeg = encode_image(sent_frame, "JPEG", quality=80)
                    headers = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(headers.encode() + jpeg + b"\r\n")

        def _wait_for_new_frame(self, sent_frame: Pixels | None) -> Pixels | None:
            with condition:
                condition.wait_for(lambda: is_closed or frame is not sent_frame)
                return frame

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), PreviewHandler) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{path}", show_frame
        finally:
            show_frame(None)
            server.shutdown()
