"""The recipes of the eight methods that the two papers compare with."""

from collections.abc import Iterator

from dgseg.recipes.spcnet_paper import SPCNET_BASELINE, SPCNET_SETUPS
from dgseg.recipes.tables import SettingsTable, build_recipe_table, merge_tables

_TITLES = {
    "ibn": "IBN-Net",
    "robustnet": "RobustNet",
    "sansaw": "SAN-SAW",
    "wildnet": "WildNet*",
    "mldg": "MLDG",
    "pinthemem": "PinTheMem",
    "drpc": "A reconstruction of DRPC",
    "fsdr": "A reconstruction of FSDR-SA",
}
_REDUCED_SETTINGS: dict[str, dict[str, SettingsTable]] = {
    "small": {"wildnet": {"grid": 24, "wild_grid": 8, "queue": 8192}, "drpc": {"copies": 1}},
    "mini": {"wildnet": {"grid": 14, "wild_grid": 4, "queue": 8192}, "drpc": {"copies": 1}},
}

# With several sources, the warm-up is still six epochs of SYNTHIA, and a calibration round 500 images.
_WHITENING: dict[str, SettingsTable] = {
    "r50": {"warmup": 0.062, "calibration": 0.00625},
    "r50-3src": {"warmup": 0.082, "calibration": 0.00416},
    "mobilenet": {"clusters": 20, "weight": 1.0},
    "shufflenet": {"clusters": 2, "weight": 0.8},
}
_META_LEARNING: SettingsTable = {
    "steps": 120_000,
    "augment": {"class_uniform": 0.0},
    "optimizer": {"exponential": 9.0},
}
_COMPARATOR_SETUPS: dict[str, tuple[str, SettingsTable]] = {
    "r50": (
        "RobustNet's code: ResNet-50, two alternating sources",
        {"steps": 2 * 40_000, "batch_size": 16, "alternate_sources": True},
    ),
    "r50-3src": ("PinTheMem's code: ResNet-50, three sources", _META_LEARNING | {"batch_size": 12}),
    "r101-1src": (
        "RobustNet's code: ResNet-101, one source",
        merge_tables(SPCNET_SETUPS["r101"][1], {"batch_size": 16, "encoder": {"output_stride": 8}}),
    ),
}
"""The published set-ups of IBN-Net and RobustNet that differ from `SPCNET_SETUPS`."""
_WILDNET: SettingsTable = {"steps": 60_000, "batch_size": 8, "optimizer": {"lr": 0.0025, "head_lr": 0.0025}}
_IMAGENET: SettingsTable = {"augment": {"references": "imagenet/train"}}
_DILATED: SettingsTable = {
    "batch_size": 2,
    "encoder": {"output_stride": 8},
    "head": {"kind": "deeplabv2", "auxiliary": False},
    "augment": {"resize": {"size": "1138x640"}, "scale": (1.0, 1.0), "crop": 640, "class_uniform": 0.0},
    "inference": {"size": "1024x512"},
}
_SANSAW: SettingsTable = {"steps": 200_000, "optimizer": {"lr": 5e-4, "head_lr": 5e-3}}
# The schedules of DRPC and FSDR are unverified: FSDR's learning rates as recalled, and a typical length.
_ASSUMED_SCHEDULE: SettingsTable = {
    "steps": 100_000,
    "optimizer": {"lr": 2.5e-4, "head_lr": 2.5e-3, "weight_decay": 1e-4},
}
_FCN: SettingsTable = {
    "encoder": {"first_dilation": "half"},
    "head": {"kind": "fcn", "width": 512, "auxiliary": True},
}


def _build_recipe(description: str, method: str, *parts: SettingsTable) -> SettingsTable:
    """SPC-Net's baseline, changed by `parts`, with `method` enabled."""
    return build_recipe_table(description, SPCNET_BASELINE, {"methods": {method: {}}}, *parts)


def iter_reduced_comparator_recipes(
    size: str, baseline: SettingsTable
) -> Iterator[tuple[str, SettingsTable]]:
    for name, title in _TITLES.items():
        method = {"methods": {name: _REDUCED_SETTINGS[size].get(name, {})}}
        yield f"{name}-{size}", build_recipe_table(f"{title} on baseline-{size}", baseline, method)


def iter_comparator_recipes() -> Iterator[tuple[str, SettingsTable]]:
    setups = {
        name: (f"SPC-Net's {summary}", setup) for name, (summary, setup) in SPCNET_SETUPS.items()
    } | _COMPARATOR_SETUPS
    for name, (summary, setup) in setups.items():
        yield f"ibn-{name}", _build_recipe(f"IBN-Net, as in {summary}", "ibn", setup)
        whitening = {"methods": {"robustnet": _WHITENING.get(name, {})}}
        yield f"robustnet-{name}", _build_recipe(f"RobustNet, as in {summary}", "robustnet", setup, whitening)
    for method in ("mldg", "pinthemem"):
        for suffix, summary, setup in (("", "one or two", {}), ("-3src", "three", {"batch_size": 12})):
            title = f"{_TITLES[method]}: ResNet-50, {summary} sources"
            yield f"{method}-r50{suffix}", _build_recipe(title, method, _META_LEARNING, setup)
    title = "WildNet*: ResNet-50, one source and no external images"
    yield "wildnet-star-r50", _build_recipe(title, "wildnet", _WILDNET)
    for sources in (2, 3):
        setup = _WILDNET | {"steps": sources * _WILDNET["steps"], "alternate_sources": True}
        for name, title, references in (("wildnet", "WildNet", _IMAGENET), ("wildnet-star", "WildNet*", {})):
            summary = f"{title}: ResNet-50, {sources} alternating sources"
            yield f"{name}-r50-{sources}src", _build_recipe(summary, "wildnet", setup, references)
    for depth in (50, 101):
        standard_stem, deep_stem = (
            {"encoder": {"name": f"resnet{depth}{tag}"}} for tag in (".tv_in1k", "c.gluon_in1k")
        )
        for method, title, parts in (
            ("wildnet", "WildNet", (SPCNET_SETUPS[f"r{depth}"][1], _WILDNET, _IMAGENET)),
            ("sansaw", "SAN-SAW", (standard_stem, _DILATED, _SANSAW)),
            ("drpc", _TITLES["drpc"], (deep_stem, _DILATED, _FCN, _ASSUMED_SCHEDULE, _IMAGENET)),
            ("fsdr", _TITLES["fsdr"], (standard_stem, _DILATED, _ASSUMED_SCHEDULE, _IMAGENET)),
        ):
            yield f"{method}-r{depth}", _build_recipe(f"{title}: ResNet-{depth}", method, *parts)
