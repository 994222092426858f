"""Tables 1 to 8 of Huang et al., CVPR 2023, and the values for the comparators that ReVT quotes."""

from dataclasses import replace

from dgseg.experiments.published import schema
from dgseg.experiments.published.schema import (
    GTA5,
    IDD,
    SYNTHIA,
    TARGET_SPLITS,
    CostColumn,
    MeanColumn,
    PaperRow,
    PaperSplit,
    PaperTable,
)

_ONE_SOURCE = (schema.GTA5_ROBUSTNET_TRAIN,)
_TWO_SOURCES = (*_ONE_SOURCE, schema.SYNTHIA_TRAIN)
_THREE_SOURCES = (*_TWO_SOURCES, schema.IDD_TRAIN)

_MODEL_PROTOCOL_METHODS = ("sansaw", "drpc", "fsdr")
"""These methods train on downsampled images, so they are scored with the model's resize rule."""
_DOWNSAMPLED_NOTE = "and is scored at 1024×512, since it trains on downsampled images"
_REMARKS = {
    "spcnet": "SPC-Net has no official training code. Its loss weights, batch and effects are guesses.",
    "sansaw": f"SAN-SAW follows its paper where its code differs, {_DOWNSAMPLED_NOTE}.",
    "drpc": f"DRPC is approximated, with colour transfer for its CycleGANs, {_DOWNSAMPLED_NOTE}.",
    "fsdr": f"FSDR is approximated by its fixed split of the spectrum, {_DOWNSAMPLED_NOTE}.",
}
_MEANS_NOTE = "The published means are computed from the published columns."
_CLASSES_NOTE = (
    "A predicted class that the labels lack adds a zero to a mean. In the authors' logs, SYNTHIA's mean is "
    "over 16 classes and IDD's over 18."
)
_INFERRED_SCHEDULE_NOTE = (
    "With several sources, the schedules of IBN-Net, RobustNet and WildNet are inferred from code."
)
_UNCONTROLLED_NOTE = (
    "The published rows are no controlled comparison: their baselines span six points on Cityscapes, their "
    "schedules run from 40,000 to 200,000 steps, and some chose their checkpoints on target data."
)

_RowSpec = tuple[str, str, str]
"""The title, recipe ("" if there is none) and published values of a row."""


def _build_row(title: str, recipe: str, published: str, sources: tuple[PaperSplit, ...]) -> PaperRow:
    method = recipe.partition("-")[0]
    protocol = "model" if method in _MODEL_PROTOCOL_METHODS else "spcnet"
    return PaperRow(title, published, recipe, sources, protocol, remark=_REMARKS.get(method, ""))


def _build_table(
    title: str,
    sources: tuple[PaperSplit, ...],
    *entries: _RowSpec,
    source_splits: tuple[PaperSplit, ...] = (),
    note: str = "",
) -> PaperTable:
    """An entry lists the values for the three targets, followed by those for `source_splits`."""
    columns: tuple[PaperSplit | MeanColumn, ...] = (*TARGET_SPLITS, MeanColumn("Avg-T", TARGET_SPLITS))
    if source_splits:
        columns += (
            *source_splits,
            MeanColumn("Avg-S", source_splits),
            MeanColumn("Avg-A", TARGET_SPLITS + source_splits),
        )
    rows = []
    for name, recipe, published in entries:
        if tokens := published.split():
            tokens = [*tokens[:3], "=", *tokens[3:], *(["=", "="] if source_splits else [])]
        rows.append(_build_row(name, recipe, " ".join(tokens), sources))
    notes = (_MEANS_NOTE, _CLASSES_NOTE if source_splits else "", note)
    return PaperTable(title, columns, tuple(rows), 2, tuple(filter(None, notes)))


_BASELINE_ROW: _RowSpec = ("baseline", "deeplab-r50", "36.03 28.15 32.61")
_FULL_METHOD_ROW = "spcnet-r50", "46.36 43.18 48.23"
_COST_ROWS: tuple[_RowSpec, ...] = (
    ("baseline", "deeplab-r50", "45.08 277.77 7.82"),
    ("IBN-Net", "ibn-r50", "45.08 277.82 8.74"),
    ("RobustNet", "robustnet-r50", "45.08 277.78 9.48"),
    ("MLDG", "mldg-r50", "45.08 277.77 9.67"),
    ("PinTheMem", "pinthemem-r50", "45.28 278.31 11.64"),
    ("SAN-SAW", "sansaw-r50", "25.63 421.86 57.58"),
    ("WildNet", "wildnet-r50", "45.21 277.16 8.61"),
    ("SPC-Net", "spcnet-r50", "45.22 286.09 9.98"),
)
_PARAMETER_COUNT_REMARKS = {
    "SAN-SAW": "The published count includes an unused second head of 0.70 M.",
    "WildNet": "The published count includes a projection head of 0.13 M, which only training uses.",
    "SPC-Net": "The published count includes the bases, and an auxiliary head of 4.73 M that never runs.",
}

SPCNET_TABLES = {
    "spcnet-1": _build_table(
        "SPC-Net, Table 1: from GTA5 and SYNTHIA",
        _TWO_SOURCES,
        ("RobustNet's baseline", "", "35.46 25.09 31.94 68.48 67.99"),
        ("PinTheMem's baseline", "", "33.42 29.07 32.19 69.63 63.93"),
        ("baseline", "deeplab-r50", "36.03 28.15 32.61 69.30 67.61"),
        ("IBN-Net", "ibn-r50", "35.55 32.18 38.09 69.72 66.90"),
        ("RobustNet", "robustnet-r50", "37.69 34.09 38.49 68.26 68.77"),
        ("MLDG", "mldg-r50", "38.84 31.95 35.60 64.61 51.69"),
        ("PinTheMem", "pinthemem-r50", "44.51 38.07 42.70 65.85 54.49"),
        ("SAN-SAW", "sansaw-r50", "42.13 37.74 42.91 63.98 62.58"),
        ("WildNet", "wildnet-r50-2src", "43.65 39.90 43.28 68.05 63.98"),
        ("WildNet*", "wildnet-star-r50-2src", "39.33 34.76 41.06 69.70 62.11"),
        ("SPC-Net", "spcnet-r50", "46.36 43.18 48.23 72.46 74.87"),
        source_splits=(GTA5, SYNTHIA),
        note=_INFERRED_SCHEDULE_NOTE,
    ),
    "spcnet-2": _build_table(
        "SPC-Net, Table 2: from GTA5, SYNTHIA and IDD",
        _THREE_SOURCES,
        ("PinTheMem's baseline", "", "52.51 47.47 54.70 70.31 67.13 71.56"),
        ("baseline", "deeplab-r50-3src", "54.16 46.24 55.57 68.35 65.12 70.07"),
        ("IBN-Net", "ibn-r50-3src", "54.39 48.91 56.06 70.73 63.68 71.02"),
        ("RobustNet", "robustnet-r50-3src", "54.70 49.00 56.90 70.06 66.40 71.02"),
        ("MLDG", "mldg-r50-3src", "54.76 48.52 55.94 69.53 59.79 67.73"),
        ("PinTheMem", "pinthemem-r50-3src", "56.57 50.18 58.31 69.99 62.99 67.58"),
        ("SAN-SAW", "sansaw-r50", "54.89 46.50 56.38 64.49 64.76 66.37"),
        ("WildNet", "wildnet-r50-3src", "55.58 50.31 57.93 67.65 61.35 70.07"),
        ("WildNet*", "wildnet-star-r50-3src", "53.61 48.92 56.18 70.98 59.69 64.52"),
        ("SPC-Net", "spcnet-r50-3src", "57.91 53.26 61.61 74.64 78.35 76.07"),
        source_splits=(GTA5, SYNTHIA, IDD),
        note=_INFERRED_SCHEDULE_NOTE,
    ),
    "spcnet-3": _build_table(
        "SPC-Net, Table 3: from GTA5 alone",
        _ONE_SOURCE,
        ("RobustNet's baseline", "", "28.95 25.14 28.18"),
        ("IBN-Net", "ibn-r50-1src", "33.85 32.30 37.75"),
        ("RobustNet", "robustnet-r50-1src", "36.58 35.20 40.33"),
        ("PinTheMem's baseline", "", "31.60 26.70 29.00"),
        ("MLDG", "mldg-r50", "36.70 32.10 32.20"),
        ("PinTheMem", "pinthemem-r50", "41.00 34.60 37.40"),
        ("SAN-SAW's baseline", "", "29.32 25.71 28.33"),
        ("SAN-SAW", "sansaw-r50", "39.75 37.34 41.86"),
        ("WildNet's baseline", "", "35.16 29.71 31.29"),
        ("WildNet", "wildnet-r50", "44.62 38.42 46.09"),
        ("baseline", "deeplab-r50-1src", "32.01 26.04 29.35"),
        ("WildNet*", "wildnet-star-r50", "40.10 34.82 39.38"),
        ("SPC-Net", "spcnet-r50-1src", "44.10 40.46 45.51"),
        note=_UNCONTROLLED_NOTE,
    ),
    "spcnet-4": _build_table(
        "SPC-Net, Table 4: other backbones",
        _TWO_SOURCES,
        ("MobileNetV2, baseline", "deeplab-mobilenet", "29.16 20.27 27.19"),
        ("MobileNetV2, IBN-Net", "ibn-mobilenet", "29.58 26.02 26.32"),
        ("MobileNetV2, RobustNet", "robustnet-mobilenet", "30.67 25.02 28.27"),
        ("MobileNetV2, SPC-Net", "spcnet-mobilenet", "39.88 34.83 38.91"),
        ("ShuffleNetV2, baseline", "deeplab-shufflenet", "29.48 26.27 31.35"),
        ("ShuffleNetV2, IBN-Net", "ibn-shufflenet", "32.61 29.55 33.20"),
        ("ShuffleNetV2, RobustNet", "robustnet-shufflenet", "33.15 31.98 34.85"),
        ("ShuffleNetV2, SPC-Net", "spcnet-shufflenet", "38.97 34.62 39.66"),
        ("ResNet-101, baseline", "deeplab-r101", "34.71 29.32 37.74"),
        ("ResNet-101, IBN-Net", "ibn-r101", "39.18 34.00 39.32"),
        ("ResNet-101, RobustNet", "robustnet-r101", "39.96 34.94 41.72"),
        ("ResNet-101, SPC-Net", "spcnet-r101", "47.93 43.62 48.79"),
    ),
    "spcnet-5": _build_table(
        "SPC-Net, Table 5: component ablation",
        _TWO_SOURCES,
        _BASELINE_ROW,
        ("baseline with the effects", "deeplab-r50-effects", ""),
        ("style projection", "spcnet-r50-projection", "44.87 42.42 46.37"),
        ("semantic clustering", "spcnet-r50-clustering", "39.01 30.60 35.19"),
        ("both", *_FULL_METHOD_ROW),
        note="The paper has no baseline with the effects, and does not say which rows use them. Here all but "
        "the first do.",
    ),
    "spcnet-6": _build_table(
        "SPC-Net, Table 6: style projection modes",
        _TWO_SOURCES,
        ("normalisation", "spcnet-r50-normalisation", "43.83 40.95 44.92"),
        ("substitution", "spcnet-r50-substitution", "45.00 42.79 45.16"),
        ("weighted", *_FULL_METHOD_ROW),
    ),
    "spcnet-7": _build_table(
        "SPC-Net, Table 7: the losses",
        _TWO_SOURCES,
        ("cross-entropy", "spcnet-r50-ce", "44.00 41.82 45.97"),
        ("with variance", "spcnet-r50-var", "45.57 42.78 46.61"),
        ("with discrimination", "spcnet-r50-dis", "45.92 42.42 47.08"),
        ("with both", *_FULL_METHOD_ROW),
    ),
    "spcnet-8": PaperTable(
        "SPC-Net, Table 8: cost",
        (
            CostColumn("M parameters", "parameters"),
            CostColumn("G multiply-adds", "multiply-adds"),
            CostColumn("ms", "milliseconds"),
        ),
        tuple(
            replace(
                _build_row(*entry, _TWO_SOURCES),
                protocol="spcnet",
                remark=_PARAMETER_COUNT_REMARKS.get(entry[0], ""),
            )
            for entry in _COST_ROWS
        ),
        2,
        (
            "The published multiply-adds fit 1024×1024, half the stated size. The published times, on a "
            "V100, would need about 140 TFLOP/s, so compare only their ratios.",
        ),
    ),
}

REVT_COMPARATOR_TABLE = _build_table(
    "ReVT, Table 7: the comparators, from GTA5 alone",
    _ONE_SOURCE,
    ("ResNet-50, WildNet's baseline", "", "35.16 29.71 31.29"),
    ("ResNet-50, IBN-Net", "ibn-r50-1src", "36.52 34.18 38.74"),
    ("ResNet-50, RobustNet", "robustnet-r50-1src", "38.78 35.64 40.38"),
    ("ResNet-50, DRPC", "drpc-r50", "37.42 32.14 34.12"),
    ("ResNet-50, SAN-SAW", "sansaw-r50", "39.75 37.34 41.86"),
    ("ResNet-50, WildNet", "wildnet-r50", "44.62 38.42 46.09"),
    ("ResNet-101, WildNet's baseline", "", "35.73 34.06 33.42"),
    ("ResNet-101, IBN-Net", "ibn-r101-1src", "37.68 36.64 36.75"),
    ("ResNet-101, RobustNet", "robustnet-r101-1src", "37.26 38.66 38.09"),
    ("ResNet-101, DRPC", "drpc-r101", "42.53 38.72 38.05"),
    ("ResNet-101, FSDR", "fsdr-r101", "44.80 41.20 43.40"),
    ("ResNet-101, SAN-SAW", "sansaw-r101", "45.33 41.18 40.77"),
    ("ResNet-101, WildNet", "wildnet-r101", "45.79 41.73 47.08"),
    note=f"The published values of IBN-Net and RobustNet are from WildNet's runs. {_UNCONTROLLED_NOTE}",
)
