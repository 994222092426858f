"""The command `label`."""

import sys
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import dgseg
from dgseg.cli.options import DeviceOption
from dgseg.cli.progress import ConsoleProgress
from dgseg.signals import raise_on_signals, sleep_forever

_DEFAULT_PORT = 8765
"""A browser keeps unsaved edits for one port, so a restarted server should get the same one."""


def label(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Output directory for the labels, new or existing.")
    ],
    images: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="IMAGES...",
            help="Images, videos and directories, or a dataset to correct. Optional if DIR exists.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Model for the initial predictions.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Class names, to start without a model.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help=f"Port to listen on. Default: {_DEFAULT_PORT}, or else any free port."
        ),
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's URL.")] = False,
    device: DeviceOption = "auto",
    # The page's Train button runs this command again with these two options.
    train_into: Annotated[Path | None, typer.Option(hidden=True)] = None,
    steps: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Label images in a browser while a model learns from the clicks."""
    if train_into:
        _train_project(out, train_into, steps, device)
        return
    from dgseg.web.server import open_browser, open_listener, serve_app

    progress = ConsoleProgress()
    class_names = [name.strip() for name in classes.split(",")] if classes else []
    with raise_on_signals(), ExitStack() as stack:
        listener = stack.enter_context(open_listener(port, _DEFAULT_PORT))
        project = stack.enter_context(
            dgseg.LabelProject(out, images or [], model, class_names, device=device, progress=progress)
        )
        from dgseg.web.access import AccessGuard
        from dgseg.web.label_app import create_label_app
        from dgseg.web.label_service import LabelService

        build_command = partial(_build_training_command, project.directory, device)
        service = stack.enter_context(closing(LabelService(project, build_command)))
        guard = AccessGuard(create_label_app(service, images or []))
        origin = stack.enter_context(serve_app(guard, listener))
        with suppress(KeyboardInterrupt, SystemExit):  # a signal is the normal way to stop
            progress.note(f"Labelling {len(project.image_ids):,} image(s) at this URL. Press Ctrl-C to stop.")
            print(f"{origin}/{guard.token}/", flush=True)
            if not no_browser:
                open_browser(f"{origin}/{guard.create_launch_token()}/")
            sleep_forever()
        progress.note("Stopping...")  # an embedding in progress takes seconds to finish
    progress.note(f"Stopped. The labels are in {out}.")


def _build_training_command(
    directory: Path, device: str, run_directory: Path, steps: int | None
) -> list[str]:
    options = [f"--out={directory}", f"--device={device}", f"--train-into={run_directory}"]
    if steps:
        options.append(f"--steps={steps}")
    return [sys.executable, "-P", "-m", "dgseg", "label", *options]


def _train_project(directory: Path, run_directory: Path, steps: int | None, device: str) -> None:
    from dgseg.web.training_job import JsonProgress, terminate_with_parent

    progress = JsonProgress()
    with raise_on_signals():
        terminate_with_parent()
        with dgseg.LabelProject(directory, sam=None, device=device, progress=progress) as project:
            project.train_model(run_directory, steps=steps, progress=progress)
