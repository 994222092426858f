"""The Typer application and its commands. Importing this module does not import torch."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from dgseg.cli import (
    adapt,
    bench,
    check,
    compare,
    evaluate,
    export,
    info,
    label,
    predict,
    reproduce,
    serve,
    train,
)
from dgseg.urls import find_url, redact_url


class _RedactingGroup(TyperGroup):
    """Redacts URL credentials in usage errors, which quote the arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._arguments = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            for argument in sorted(self._arguments, key=len, reverse=True):
                if url := find_url(argument):
                    for quoted in (url, repr(url)[1:-1]):
                        error.message = error.message.replace(quoted, redact_url(url))
            raise


app = typer.Typer(
    cls=_RedactingGroup,
    help="Train semantic segmentation models that generalize to unseen domains.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dgseg {version('dgseg')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": train.demo,
    "recipes": train.recipes,
    "check": check.check,
    "train": train.train,
    "label": label.label,
    "pick": adapt.pick,
    "adapt": adapt.adapt,
    "average": train.average,
    "compare": compare.compare,
    "reproduce": reproduce.reproduce,
    "eval": evaluate.evaluate,
    "score": evaluate.score,
    "sweep": evaluate.sweep,
    "report": evaluate.report,
    "predict": predict.predict,
    "serve": serve.serve,
    "bench": bench.bench,
    "export": export.export,
    "info": info.info,
}
"""In the order of `--help`. At 80 columns, a docstring's first sentence is truncated after 63 characters."""
for name, command in _COMMANDS.items():
    app.command(name)(command)
