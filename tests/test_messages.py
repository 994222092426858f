"""Messages name options as keywords in Python, and as flags on the command line."""

import pickle

import pytest

from dgseg import DgsegError
from dgseg.messages import Message, format_command, format_option, format_overrides, get_cli_text


@pytest.mark.parametrize(
    ("part", "python_text", "cli_text"),
    [
        (format_option("bit_depth"), "'bit_depth'", "--bit-depth"),
        (format_option("precision", "fp32"), "precision='fp32'", "--precision fp32"),
        (format_option("overwrite", True), "overwrite=True", "--overwrite"),
        (format_command("eval"), "dgseg.evaluate", "'dgseg eval'"),
        (
            format_overrides({"watch": False, "head.kind": "linear"}),
            "set={'watch': False, 'head.kind': 'linear'}",
            "--set watch=false --set head.kind=linear",
        ),
    ],
)
def test_nested_error_keeps_both_renderings(part, python_text, cli_text):
    error = pickle.loads(pickle.dumps(DgsegError(DgsegError("Use ", part), ".")))
    assert (str(error), get_cli_text(error)) == (f"Use {python_text}.", f"Use {cli_text}.")


def test_message_leaves_file_names_unchanged():
    assert Message("Cannot open my --size notes.png") == "Cannot open my --size notes.png"


def test_message_redacts_url_credentials():
    message = Message("Cannot open ", "rtsp://user:secret@camera/live", ".")
    assert message == message.cli_text == "Cannot open rtsp://***."
