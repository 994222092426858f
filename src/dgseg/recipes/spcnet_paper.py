"""The recipes of the SPC-Net paper."""

from collections.abc import Iterator
from typing import get_args

from dgseg.augment.settings import Effect
from dgseg.recipes.tables import SettingsTable, build_recipe_table, merge_tables

# SPC-Net's baseline, for two sources with four images per source.
SPCNET_BASELINE: SettingsTable = {
    "batch_size": 8,
    "encoder": {"name": "resnet50.tv_in1k", "output_stride": 16, "first_dilation": "full"},
    "head": {"kind": "deeplab", "auxiliary": True},
    "members": {"presets": ("robustnet",)},
    "augment": {"scale": (0.5, 2.0), "crop": 768, "max_class_share": 1.0, "class_uniform": 0.5},
    "optimizer": {
        "kind": "sgd",
        "lr": 0.01,
        "head_lr": 0.01,
        "power": 0.9,
        "warmup": 0.0,
        "weight_decay": 5e-4,
    },
    "loss": {"mean_over": "labelled", "auxiliary_labels": "shrunk"},
}
_AS_PUBLISHED: SettingsTable = {"warm_start": False, "mask_unused": False}
EFFECTS_TABLE: SettingsTable = {"augment": {"effects": {"probability": 0.5}}}
_SPCNET_METHOD: SettingsTable = {
    **EFFECTS_TABLE,
    "head": {"auxiliary": False},
    "methods": {
        "style_projection": _AS_PUBLISHED | {"detach": True, "temperature": 1.0},
        "semantic_clustering": _AS_PUBLISHED
        | {"shared_start": False, "logits": "auto", "variance_weight": 0.1, "discrimination_weight": 0.1},
    },
}
SPCNET_SETUPS: dict[str, tuple[str, SettingsTable]] = {
    "r50": ("Table 1: ResNet-50, two sources", {}),
    "r50-3src": ("Table 2: ResNet-50, three sources", {"steps": 100_000, "batch_size": 12}),
    "r50-1src": ("Table 3: ResNet-50, one source", {"batch_size": 16}),
    "r101": ("Table 4: ResNet-101", {"encoder": {"name": "resnet101s.gluon_in1k"}}),
    "mobilenet": ("Table 4: MobileNetV2", {"encoder": {"name": "mobilenetv2_100.tv_in1k"}}),
    "shufflenet": ("Table 4: ShuffleNetV2", {"encoder": {"name": "shufflenet_v2_x1_0"}}),
}
# Ten bases from one source: no effect, and every effect except the manhole.
_PSEUDO_DOMAINS: SettingsTable = {
    "domains": "effects",
    "augment": {"effects": {"kinds": get_args(Effect)[:9]}},
}
_ABLATIONS: dict[str, tuple[str, SettingsTable]] = {
    "projection": ("Table 5: style projection alone", {"semantic_clustering": False}),
    "clustering": ("Table 5: semantic clustering alone", {"style_projection": False}),
    "normalisation": ("Table 6: no style injected", {"style_projection": {"mode": "normalisation"}}),
    "substitution": ("Table 6: the nearest style", {"style_projection": {"mode": "substitution"}}),
    "ce": (
        "Table 7: cross-entropy alone",
        {"semantic_clustering": {"variance_weight": 0, "discrimination_weight": 0}},
    ),
    "var": ("Table 7: with the variance loss", {"semantic_clustering": {"discrimination_weight": 0}}),
    "dis": ("Table 7: with the discrimination loss", {"semantic_clustering": {"variance_weight": 0}}),
}


def iter_spcnet_recipes() -> Iterator[tuple[str, SettingsTable]]:
    for name, (summary, setup) in SPCNET_SETUPS.items():
        method = merge_tables(_SPCNET_METHOD, _PSEUDO_DOMAINS if name == "r50-1src" else {})
        yield (
            f"spcnet-{name}",
            build_recipe_table(f"SPC-Net paper, {summary}", SPCNET_BASELINE, setup, method),
        )
        yield f"deeplab-{name}", build_recipe_table(f"The baseline of spcnet-{name}", SPCNET_BASELINE, setup)
    yield (
        "deeplab-r50-effects",
        build_recipe_table("deeplab-r50 with the effects: Table 5's control", SPCNET_BASELINE, EFFECTS_TABLE),
    )
    for name, (summary, methods) in _ABLATIONS.items():
        yield (
            f"spcnet-r50-{name}",
            build_recipe_table(
                f"SPC-Net paper, {summary}", SPCNET_BASELINE, _SPCNET_METHOD, {"methods": methods}
            ),
        )
