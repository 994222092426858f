"""The recipes of the ReVT paper."""

from dgseg.recipes.tables import SettingsTable, build_members_table, build_recipe_table


def _build_segformer_table(size: str) -> SettingsTable:
    return {"encoder": {"name": f"mit_{size}", "drop_path": 0.1}, "head": {"kind": "segformer", "width": 768}}


# The defaults hold the rest of the ReVT paper's set-up: AdamW, 40,000 steps of two 512×512 crops.
_REVT_PAPER: SettingsTable = {
    "augment": {"resize": {"size": "1280x720", "antialias": False}, "pixmix": {"arithmetic": "released"}},
    "inference": {"size": "1024x512", "antialias": False},
}
_REVT_SGD: SettingsTable = {
    "steps": 60_000,
    "optimizer": {
        "kind": "sgd",
        "lr": 1e-3,
        "head_lr": 1e-2,
        "min_lr": 1e-4,
        "power": 0.9,
        "warmup": 0.0,
        "weight_decay": 5e-4,
    },
}
_REVT_DEEPLAB: SettingsTable = {
    "encoder": {"name": "resnet101c.gluon_in1k", "output_stride": 8},
    "head": {"kind": "deeplab-separable", "width": 512, "auxiliary": True},
}

REVT_RECIPES: dict[str, SettingsTable] = {
    **{
        f"{method}-{size}": build_recipe_table(
            f"ReVT paper, Table 7: SegFormer-{size.upper()}, {summary}",
            _REVT_PAPER,
            _build_segformer_table(size),
            presets,
        )
        for size in ("b2", "b3", "b5")
        for method, summary, presets in (
            ("revt", "presets 1, 4 and 6", build_members_table(1, 4, 6)),
            ("baseline", "one model", build_members_table(1)),
        )
    },
    "revt-b5-sgd": build_recipe_table(
        "ReVT paper, Table 4: SegFormer-B5, SGD",
        _REVT_PAPER,
        _build_segformer_table("b5"),
        _REVT_SGD,
        build_members_table(1, 1, 1),
    ),
    "revt-r101": build_recipe_table(
        "ReVT paper, Table 4: ResNet-101 DeepLabv3+, AdamW",
        _REVT_PAPER,
        _REVT_DEEPLAB,
        build_members_table(1, 1, 1),
    ),
    "revt-r101-sgd": build_recipe_table(
        "ReVT paper, Table 4: ResNet-101 DeepLabv3+, SGD",
        _REVT_PAPER,
        _REVT_DEEPLAB,
        _REVT_SGD,
        build_members_table(1, 1, 1),
    ),
}
