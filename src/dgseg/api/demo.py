"""`dgseg demo`: trains a baseline and ReVT on synthetic scenes of one style, and evaluates on others."""

import re
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from dgseg.api.load import load
from dgseg.api.predict import predict
from dgseg.api.train import train
from dgseg.data.formats.masks import read_mask
from dgseg.data.synthetic_scenes import SCENE_CLASS_NAMES, SCENE_STYLES, SOURCE_STYLE, render_scene
from dgseg.errors import DgsegError
from dgseg.evaluation.records import EvalResults
from dgseg.files import check_overwrite, write_text
from dgseg.inference.predictor import Predictor
from dgseg.media.images import read_image
from dgseg.messages import format_command, format_option
from dgseg.methods.averaging.settings import AverageSettings
from dgseg.models.settings import PRETRAINED, RANDOM
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.recipes.recipe import Recipe
from dgseg.runs.directory import RunDirectory
from dgseg.runs.resume import check_can_train
from dgseg.training.trainer import record_model_paths

_OUTPUT_NAMES = ("data", "ordinary", "start", "run", "predictions", "overview.jpg", "README.txt")
_README_SIGNATURE = "Written by dgseg demo"
_README_SEED_PATTERN = re.compile(r"seed is (\d+)\.\s*\Z")
"""The signature and the last line of README.txt identify a demo directory and its scenes."""
_README_TEMPLATE = """{signature}. The scenes are synthetic, so the scores do not apply to real images.

overview.jpg  one scene per style, its ground truth, and the masks of both networks
data/         the training set, and test sets in its style and in unseen styles
ordinary/     the baseline: a ResNet-18 trained with standard colour jitter
start/        DINOv2-S, trained in the same way: the initial weights of all members
run/          ReVT's members, their average, results.json and report.html
predictions/  the average's masks and overlays for the test sets

The scenes' seed is {seed}.
"""
_SCENE_SIZE = (192, 384)
_SCENES_PER_SEED = 1000
_TEST_SET_NAME_BY_STYLE = {
    style: style if style == SOURCE_STYLE else f"unseen-{style}" for style in SCENE_STYLES
}
_BASELINE_TITLE, _AVERAGE_TITLE = "ordinary ResNet-18", "DINOv2-S with ReVT"
_START_STEP_FACTOR = 5
"""Steps of the "start" run, which trains the members' initial weights, relative to a member's steps."""
_START_OVERRIDES = {
    "members.presets": [1],
    "average": AverageSettings().model_dump(),
    "optimizer": {"lr": 1e-3, "head_lr": 8e-3},
}
BASELINE_OVERRIDES: dict[str, Any] = {
    "encoder": {"name": "resnet18.a1_in1k", "blocks": 0, "shrink": 1},
    "head.kind": "segformer",
    "tuning": {"adapter": "none", "frozen": 0},
    "augment.crop": 128,
    "optimizer.lr": 2e-3,
}
"""Applied to the "start" recipe, whose steps, losses and augmentation the baseline keeps."""


def run_demo(
    out: Path,
    recipe: Recipe,
    *,
    seed: int = 0,
    scenes: tuple[int, int] = (160, 12),
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
) -> EvalResults:
    """Render the datasets, train, evaluate and predict.

    Args:
        recipe: the recipe of ReVT's members.
        scenes: the number of training images, and of test images per style.

    Returns:
        The results of the baseline, of the members and of their average, in this order.
    """
    start = recipe.changed(
        _START_OVERRIDES | {"steps": round(_START_STEP_FACTOR * recipe.resolve_auto_defaults().steps)}
    )
    recipes = {
        "ordinary": _build_baseline_recipe(start),
        "start": start,
        "run": record_model_paths(recipe, out / "start", None),
    }
    _prepare_output_directory(out, recipes, seed, overwrite)
    source, brief = out / "data" / "source", progress.brief()
    targets = {style: out / "data" / name for style, name in _TEST_SET_NAME_BY_STYLE.items()}
    options: dict[str, Any] = {
        "device": device,
        "precision": precision,
        "overwrite": overwrite,
        "progress": brief,
    }
    eval_options: dict[str, Any] = options | {"eval": [*targets.values()], "held_out": targets[SOURCE_STYLE]}

    progress.note("1/5 Rendering street scenes: daytime for training, and three other styles for testing")
    source_count, test_count = scenes
    test_seeds = range(seed * _SCENES_PER_SEED, seed * _SCENES_PER_SEED + test_count)
    _render_dataset(source, SOURCE_STYLE, range(test_seeds.stop, test_seeds.stop + source_count), brief)
    for style, directory in targets.items():
        _render_dataset(directory, style, test_seeds, brief)
    progress.note("2/5 Training the baseline, a ResNet-18")
    baseline_results = train(recipes["ordinary"], source, out / "ordinary", **eval_options)["results"]
    progress.note("3/5 Training DINOv2-S, as the initial weights of ReVT's members")
    train(start, source, out / "start", **options)
    progress.note("4/5 Training the members with different augmentations, and averaging their encoders")
    report = train(recipes["run"], source, out / "run", **eval_options)
    progress.note("5/5 Predicting the masks")
    predict(out / "run", [target / "images" for target in targets.values()], out / "predictions", **options)
    models = {_BASELINE_TITLE: load(out / "ordinary", device), _AVERAGE_TITLE: load(out / "run", device)}
    _render_overview(targets, models).save(out / "overview.jpg", quality=92)
    for result in baseline_results:
        result["model"] = _BASELINE_TITLE
    report["results"][:0] = baseline_results
    return report


def _build_baseline_recipe(start: Recipe) -> Recipe:
    """Drop the user's encoder weights and methods, which are meant for the DINOv2 network."""
    weights = RANDOM if start.encoder.weights == RANDOM else PRETRAINED
    return (
        start.model_copy(update={"methods": {}})
        .changed(BASELINE_OVERRIDES)
        .changed({"encoder.weights": weights})
    )


def _prepare_output_directory(out: Path, recipes: dict[str, Recipe], seed: int, overwrite: bool) -> None:
    """Write README.txt, after checking that `out` holds no foreign files and no demo with other settings."""
    readme = out / "README.txt"
    stored_text = readme.read_text("utf-8", "replace") if readme.is_file() else ""
    is_demo = stored_text.startswith(_README_SIGNATURE)
    check_overwrite(
        (out / name for name in _OUTPUT_NAMES), lambda _: is_demo, format_command("demo"), overwrite
    )
    if is_demo and not overwrite:
        if _README_SEED_PATTERN.findall(stored_text) != [str(seed)]:
            raise DgsegError(
                f"{out} holds a demo whose seed is not {seed}. Choose another ",
                format_option("out"),
                ", or pass ",
                format_option("overwrite", True),
                ".",
            )
        for name, recipe in recipes.items():
            check_can_train(RunDirectory(out / name), recipe)
    write_text(readme, _README_TEMPLATE.format(signature=_README_SIGNATURE, seed=seed))


def compute_unseen_means(report: EvalResults) -> list[float]:
    """Return every model's mean mIoU over the unseen styles, in the order of the results."""
    scores: dict[str, list[float]] = {}
    for result in report["results"]:
        if Path(result["dataset"]).name != _TEST_SET_NAME_BY_STYLE[SOURCE_STYLE]:
            scores.setdefault(result["model"], []).append(result["miou"])
    return list(map(fmean, scores.values()))


def _render_dataset(directory: Path, style: str, seeds: range, progress: Progress) -> None:
    write_text(directory / "classes.txt", "\n".join(SCENE_CLASS_NAMES) + "\n")
    with progress.task(f"Rendering {directory}", len(seeds)) as advance:
        for seed in seeds:
            for subdirectory, pixels in zip(
                ("images", "labels"), render_scene(style, seed, _SCENE_SIZE), strict=True
            ):
                (directory / subdirectory).mkdir(exist_ok=True)
                name = f"{style}-{seed % _SCENES_PER_SEED:03}.png"
                Image.fromarray(pixels).save(directory / subdirectory / name, compress_level=1)
            advance("")


def _render_overview(targets: dict[str, Path], models: dict[str, Predictor]) -> Image.Image:
    """Render a grid with one column per style. The rows are the scene, its label and the models' masks."""
    columns = []
    for index, (style, directory) in enumerate(targets.items()):
        paths = sorted((directory / "images").glob(f"{style}-*.png"))
        path = paths[index % len(paths)]
        image, label = read_image(path), read_mask(directory / "labels" / path.name)
        tiles = {
            f"{directory.name} (synthetic)": image,
            "ground truth": models[_AVERAGE_TITLE].overlay(image, label),
        }
        tiles |= {title: model.overlay(image) for title, model in models.items()}
        column = Image.fromarray(np.vstack(list(tiles.values())))
        for row, title in enumerate(tiles):
            position = (6, row * len(image) + 3)
            ImageDraw.Draw(column).text(
                position, title, "white", font_size=20, stroke_width=2, stroke_fill="black"
            )
        columns.append(np.asarray(column))
    return Image.fromarray(np.hstack(columns))
