"""The commands `demo`, `recipes`, `train` and `average`."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

import dgseg
from dgseg.cli.options import (
    DecoderOption,
    DeviceOption,
    EveryDecoderOption,
    JsonOption,
    OverwriteOption,
    PrecisionOption,
    RunDirectoryOption,
    SetOption,
    SourcesOption,
    StepsOption,
    add_run_options,
    parse_overrides,
    parse_run_options,
)
from dgseg.cli.progress import open_resumable_progress
from dgseg.cli.tables import print_result, print_scores, print_table
from dgseg.methods.averaging.settings import AverageScope
from dgseg.recipes.shipped import BUILTIN_RECIPES, STARTER_RECIPES


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output directory.")] = Path("dgseg-demo"),
    seed: Annotated[int, typer.Option(min=0, help="Random seed of the synthetic scenes.")] = 0,
    overrides: SetOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Compare ReVT with a baseline on synthetic street scenes.

    The scenes are generated, so no dataset is needed.
    """
    recipe = dgseg.Recipe.named("demo", parse_overrides(overrides))
    from dgseg.api.demo import compute_unseen_means, run_demo

    with open_resumable_progress(out, out / "ordinary" if overwrite else None) as progress:
        report = run_demo(
            out, recipe, seed=seed, device=device, precision=precision, overwrite=overwrite, progress=progress
        )
    print_scores({"results": report["results"]})
    baseline, *others = compute_unseen_means(report)
    members, average = fmean(others[:-1] or others), others[-1]
    print(f"Unseen styles: ResNet-18 {baseline:.1f}, DINOv2 members {members:.1f}, averaged {average:.1f}")
    print("The scenes are synthetic, so the scores do not predict accuracy on real images.")
    print(f"Open {out / 'overview.jpg'} and {out / 'run' / 'report.html'}. Then train on your own data:")
    print("  dgseg train fast --source data/sim --eval data/real --out runs/fast")


def recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Built-in recipe name or TOML file.")
    ] = None,
    overrides: SetOption = None,
) -> None:
    """List the built-in training recipes, or print one as TOML."""
    if name is not None:
        print(dgseg.Recipe.named(name, parse_overrides(overrides)).to_toml(), end="")
        return
    research_recipes = [name for name in BUILTIN_RECIPES if name not in STARTER_RECIPES]
    for title, names in (("research recipe", research_recipes), ("starter recipe", STARTER_RECIPES)):
        rows = ([name, BUILTIN_RECIPES[name]["description"]] for name in names)
        print_table([title, "description"], rows, "left")


@add_run_options
def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="Built-in recipe name or TOML file.")],
    source: SourcesOption,
    out: RunDirectoryOption,
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="Trained model to fine-tune.")] = None,
    member: Annotated[
        int | None,
        typer.Option(help="Train only the member with this index. Rerun without it to average the members."),
    ] = None,
    steps: StepsOption = None,
    every_decoder: EveryDecoderOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Train a segmentation model from a recipe and evaluate it.

    If the recipe trains several networks (members), the final model is the average of their weights.
    """
    keywords = parse_run_options(options)
    resolved_recipe = dgseg.Recipe.named(recipe, keywords.pop("set"))  # validated before torch is imported
    with open_resumable_progress(out, out if keywords["overwrite"] else None) as progress:
        report = dgseg.train(
            resolved_recipe,
            source,
            out,
            init=init,
            member=member,
            steps=steps,
            every_decoder=every_decoder,
            progress=progress,
            **keywords,
        )
    print_result(report, as_json, print_scores)
    if member is None or resolved_recipe.member_count == 1:
        progress.note(
            f"The model is {out / 'model.safetensors'}. For curves: tensorboard --logdir {out / 'logs'}"
        )
    else:
        progress.note(
            f"Member {member} is trained. After the last member, rerun without --member to average them."
        )


def average(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Model files or run directories, or one ReVT run.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Model file to write.")],
    scope: Annotated[AverageScope, typer.Option(help="Part of the network to average.")] = "encoder",
    decoder: DecoderOption = 0,
    weight: Annotated[
        list[float] | None, typer.Option(help="Weight in the average. Repeat once per model. Default: equal.")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Average the weights of several models.

    The models must have been trained from the same pretrained weights.
    """
    path = dgseg.average(models, out, scope=scope, decoder=decoder, weights=weight or (), overwrite=overwrite)
    print(f"Wrote {path}")
