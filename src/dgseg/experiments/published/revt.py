"""Tables 3 to 7 and Figure 4 of Termöhlen, Bartels and Fingscheidt, ICCV Workshops 2023."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dgseg.augment.settings import Preset
from dgseg.experiments.published import schema
from dgseg.experiments.published.schema import (
    CITYSCAPES_DEV,
    GTA5,
    SYNTHIA,
    TARGET_SPLITS,
    CostColumn,
    MeanColumn,
    PaperRow,
    PaperTable,
)

_B5_RECIPE, _BASELINE_PRESETS = "revt-b5", (1, 1, 1)
_DEVIATION_NOTE = "Values are the mean ± population standard deviation over the members or their decoders."
_POOLING_NOTE = "The deviation of a mean over datasets pools all its scores, as in the paper."
_DEV_SPLIT_NOTE = (
    "The paper's sample of Cityscapes, CS dev, is unpublished. dgseg samples one of the same size."
)
_MAPPING_NOTE = "The paper's mapping of Mapillary's classes is unpublished. dgseg uses the standard one."


def _build_row(
    title: str, published: str, recipe: str = _B5_RECIPE, presets: Any = _BASELINE_PRESETS, **options: Any
) -> PaperRow:
    return PaperRow(title, published, recipe, (schema.GTA5_TRAIN,), "revt", presets, **options)


def _iter_scope_rows(network: str, recipe: str, published: str) -> Iterator[PaperRow]:
    for scope, value in zip((None, "encoder", "decoder", "full"), published.split(), strict=False):
        yield _build_row(f"{network}, {scope or 'no averaging'}", value, recipe, scope=scope)


def _build_dev_table(title: str, *rows: PaperRow, notes: tuple[str, ...] = ()) -> PaperTable:
    return PaperTable(title, (CITYSCAPES_DEV,), rows, 1, (_DEVIATION_NOTE, _DEV_SPLIT_NOTE, *notes))


def _iter_ensemble_rows() -> Iterator[PaperRow]:
    for curve, options in (
        ("ReVT", {"scope": "encoder"}),
        ("encoder ensemble", {"ensemble": "encoder"}),
        ("mean ensemble", {"ensemble": "mean"}),
        ("product ensemble", {"ensemble": "product"}),
    ):
        for count in range(2, schema.MAX_MEMBER_COUNT + 1):
            yield _build_row(f"{curve}, {count} models", "", presets=(1,) * count, curve=curve, **options)


def _iter_preset_rows(prefix: str, recipe: str, values: dict[str, str]) -> Iterator[PaperRow]:
    """A key of one digit means three separate models with that preset; three digits mean their average."""
    for digits, published in values.items():
        presets: list[Preset] = [int(digit) for digit in digits]  # type: ignore[misc]
        if len(presets) == 1:
            yield _build_row(f"{prefix}preset {digits}", published, recipe, tuple(presets * 3))
        else:
            title = f"{prefix}ReVT {','.join(digits)}"
            yield _build_row(title, published, recipe, tuple(presets), scope="encoder")


_TABLE_6 = {
    "1": "68.2 33.8 44.3 39.1 45.3 43.3 46.8 45.2",
    "111": "68.6 35.5 47.5 41.5 49.3 45.3 49.3 48.0",
    "2": "68.5 32.3 42.0 37.2 42.5 42.3 45.5 43.4",
    "222": "69.1 34.1 44.4 39.3 44.9 44.1 47.6 45.5",
    "3": "69.0 33.0 42.8 37.9 42.3 41.1 46.4 43.3",
    "333": "69.7 35.0 46.0 40.5 45.7 43.5 48.8 46.0",
    "4": "65.1 35.4 46.5 41.0 46.9 46.1 51.2 48.1",
    "444": "65.7 36.2 48.6 42.4 48.8 47.5 53.2 49.8",
    "5": "68.0 34.3 45.7 40.0 46.8 44.2 49.4 46.8",
    "555": "68.5 35.9 47.3 41.6 48.6 45.9 51.2 48.6",
    "6": "64.3 35.2 46.2 40.7 47.5 46.7 51.5 48.6",
    "666": "64.9 36.1 48.0 42.1 49.7 48.5 53.5 50.5",
    "456": "66.4 36.9 47.9 42.4 49.5 48.1 53.1 50.2",
    "146": "66.4 37.3 48.6 42.9 50.0 48.0 52.8 50.2",
}
_TABLE_7 = {
    "B2": {
        "1": "41.73 38.77 44.15 31.20 65.95 30.20 44.34 44.36 12.0",
        "444": "45.06 40.44 49.46 33.29 62.57 36.62 48.94 46.16 12.0",
        "456": "45.55 43.43 49.91 33.16 63.58 36.66 49.27 47.13 12.0",
        "146": "46.27 43.29 49.84 33.29 63.74 36.01 50.13 47.29 12.0",
    },
    "B3": {
        "1": "43.92 42.96 46.36 32.57 67.59 34.44 45.18 46.68 10.7",
        "444": "46.19 46.04 51.39 34.31 64.00 39.16 48.23 48.39 10.7",
        "456": "47.95 48.26 52.59 36.80 64.70 40.96 49.84 50.06 10.7",
        "146": "48.33 48.17 52.28 36.67 65.14 41.38 49.74 50.12 10.7",
    },
    "B5": {
        "1": "45.31 43.32 46.85 33.81 68.17 36.22 46.16 47.49 9.7",
        "444": "48.81 47.52 53.21 36.18 65.67 39.19 45.86 50.28 9.7",
        "456": "49.55 48.11 53.06 36.86 66.38 40.36 46.88 50.79 9.7",
        "146": "49.96 48.01 52.76 37.27 66.40 41.15 50.39 50.88 9.7",
    },
}
_PRESETS_NOTE = (
    "Preset 4 always flips, preset 5 always has PhotoAug, and PixMix* mixes with generated fractals; the "
    "authors' release differs in these."
)


def _iter_main_rows() -> Iterator[PaperRow]:
    for size, values in _TABLE_7.items():
        baseline, *averages = _iter_preset_rows(f"{size}, ", f"revt-{size.lower()}", values)
        yield from (replace(baseline, title=f"{size}, baseline"), *averages)


REVT_TABLES = {
    "revt-3": _build_dev_table(
        "ReVT, Table 3: what to average",
        *_iter_scope_rows("B5", _B5_RECIPE, "44.3 47.5 31.5 34.2"),
        *_iter_scope_rows("ResNet-101, SGD", "revt-r101-sgd", "34.7 31.9 1.9 1.9"),
    ),
    "revt-4": _build_dev_table(
        "ReVT, Table 4: the optimiser",
        *_iter_scope_rows("B5, AdamW", _B5_RECIPE, "44.3 47.5"),
        *_iter_scope_rows("B5, SGD", "revt-b5-sgd", "46.2 46.9"),
        *_iter_scope_rows("ResNet-101, AdamW", "revt-r101", "35.3 38.5"),
        *_iter_scope_rows("ResNet-101, SGD", "revt-r101-sgd", "34.7 31.9"),
    ),
    "revt-5": _build_dev_table(
        "ReVT, Table 5: parts of the encoder",
        _build_row("no averaging", "44.3±1.9"),
        _build_row("whole encoder", "47.5±0.1", scope="encoder"),
        _build_row("patch embedding", "44.7±1.7", scope="patch-embedding"),
        _build_row("attention", "45.4±1.1", scope="attention"),
        _build_row("Mix-FFN", "47.0±0.6", scope="mix-ffn"),
        _build_row("convolutional", "45.1±1.5", scope="convolutional"),
        _build_row("fully connected", "46.8±0.6", scope="fully-connected"),
    ),
    "revt-6": PaperTable(
        "ReVT, Table 6: augmentations",
        (
            *(GTA5, SYNTHIA, CITYSCAPES_DEV, MeanColumn("OOD mean", (SYNTHIA, CITYSCAPES_DEV))),
            *(*TARGET_SPLITS, MeanColumn("Test* mean", TARGET_SPLITS)),
        ),
        tuple(_iter_preset_rows("", _B5_RECIPE, _TABLE_6)),
        1,
        (_DEVIATION_NOTE, _POOLING_NOTE, _DEV_SPLIT_NOTE, _MAPPING_NOTE, _PRESETS_NOTE),
    ),
    "revt-7": PaperTable(
        "ReVT, Table 7: the main result",
        (
            *(*TARGET_SPLITS, SYNTHIA, GTA5, schema.ACDC, schema.KITTI),
            *(MeanColumn("BM mean", (*TARGET_SPLITS, SYNTHIA, GTA5)), CostColumn("frames/s", "frame rate")),
        ),
        tuple(_iter_main_rows()),
        2,
        (
            _DEVIATION_NOTE,
            _POOLING_NOTE,
            _MAPPING_NOTE,
            _PRESETS_NOTE,
            "The published frame rates are an A100's.",
        ),
    ),
    "revt-fig4": _build_dev_table(
        "ReVT, Figure 4: ensembles of two to seven models",
        *_iter_ensemble_rows(),
        notes=(
            "The paper gives the curves without their values. Its ReVT peaks at three models, and leads "
            "every ensemble by at least 1.5 points, and by 2.0 at three.",
            "The mean ensemble averages probabilities, as the paper says. The authors' release averages "
            "logits, which is the product ensemble.",
        ),
    ),
}
