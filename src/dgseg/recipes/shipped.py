"""The recipes that come with the package, written as differences from the default settings."""

from dgseg.recipes.comparators import iter_comparator_recipes, iter_reduced_comparator_recipes
from dgseg.recipes.revt_paper import REVT_RECIPES
from dgseg.recipes.spcnet_paper import EFFECTS_TABLE, SPCNET_BASELINE, iter_spcnet_recipes
from dgseg.recipes.tables import SettingsTable, build_members_table, build_recipe_table, merge_tables

# All sources are resized to one area, so a crop covers the same fraction of the scene at the same cost.
_SMALL: SettingsTable = {
    "checkpoint_every": 100,
    "augment": {"resize": {"size": "0.2MP"}, "scale": (0.75, 1.75)},
    "loss": {"mean_over": "labelled"},
}
_SMALL_RESNET: SettingsTable = {
    "steps": 600,
    "batch_size": 8,
    "encoder": {"name": "resnet18.a1_in1k", "output_stride": 16},
    "head": {"kind": "deeplab-separable", "width": 256},
    "augment": {"crop": 192},
    "optimizer": {"lr": 3e-4, "head_lr": 3e-3, "warmup": 0.05},
}
_SMALL_DINO: SettingsTable = {
    "steps": 500,
    "batch_size": 4,
    "encoder": {"name": "vit_small_patch14_dinov2.lvd142m"},
    "head": {"kind": "linear"},
    "augment": {"crop": 224},
    "optimizer": {"lr": 2e-5, "head_lr": 2e-3, "warmup": 0.06},
}
_ADAPTED_DINO: SettingsTable = {
    "steps": "auto",
    "batch_size": 4,
    "inference": {"window": "auto"},
    "checkpoint_every": 250,
    "encoder": {"name": "vit_small_patch14_dinov2.lvd142m"},
    "head": {"kind": "detail", "width": 64},
    "tuning": {"adapter": "soma", "frozen": 1 / 3},
    "augment": {
        "resize": {"size": "auto"},
        "scale": (0.7, 1.75),
        "crop": "auto",
        "class_uniform": 0.7,
        "rarity": 0.5,
        "close_gaps": 0.02,
    },
    "optimizer": {
        "lr": 3e-4,
        "head_lr": 2e-3,
        "warmup": 0.06,
        "weight_decay": 0.05,
        "anneal_weight_decay": True,
    },
    "loss": {"mean_over": "labelled", "dice": 1.0},
}
_GENERALIZATION_BASE: SettingsTable = merge_tables(
    _ADAPTED_DINO,
    {
        "tuning": {"keep": 0.7, "head_steps": "auto", "calibrate_area": True},
        "augment": {"low_contrast": "auto"},
        "loss": {"thin_recall": "auto"},
    },
)
# In a short run, a larger crop and more steps improve accuracy more than a larger batch.
_FAST: SettingsTable = {"batch_size": 2, "auto": {"size": "0.22MP", "crop": 308, "steps": 1800}}
_STRONG: SettingsTable = {
    "auto": {"size": "0.5MP", "crop": 336, "steps": 4000},
    "encoder": {"name": "vit_base_patch14_dinov2.lvd142m"},
    "optimizer": {"lr": 2e-4, "head_lr": 1e-3},
}
_BEST: SettingsTable = {
    "auto": {"size": "0.8MP", "crop": 518, "steps": 20_000},
    "checkpoint_every": 1000,
    "encoder": {"name": "vit_large_patch14_dinov2.lvd142m"},
    "head": {"width": 128},
    "optimizer": {"lr": 1e-4, "head_lr": 5e-4},
}
_REALTIME: SettingsTable = {
    "auto": {"size": "0.2MP", "crop": 336, "steps": 20_000},
    "checkpoint_every": 500,
    "encoder": {"blocks": 7, "shrink": 3, "attention_fraction": 2 / 3, "mlp_fraction": 0.5},
    "head": {"width": 32, "cells": 8, "bottleneck": 96},
    "tuning": {"frozen": 0.25, "round_weights": True},
    "optimizer": {"lr": 5e-4, "head_lr": 3e-3, "warmup": 0.03},
}
_DEMO: SettingsTable = {
    "steps": 60,
    "inference": {"window": 0},
    "encoder": {"blocks": 8},
    "head": {"cells": 7},
    "tuning": {"adapter": "lora", "frozen": 0.25},
    "augment": {"resize": {"size": "0.12MP"}, "scale": (0.75, 1.25), "crop": 140, "close_gaps": 0.0},
    "optimizer": {"lr": 5e-4, "head_lr": 1e-3},
}
_SHORT_SPCNET: SettingsTable = {
    **EFFECTS_TABLE,
    "domains": "effects",
    "methods": {"style_projection": {}, "semantic_clustering": {}},
}
_SMALL_SPCNET: SettingsTable = {
    "augment": {"class_uniform": 0.5},
    "optimizer": {"lr": 1e-3},  # projection changes the pretrained features, so the encoder must move further
}
_MINI: SettingsTable = merge_tables(
    SPCNET_BASELINE,
    {
        "steps": 600,
        "checkpoint_every": 200,
        "head": {"width": 128},
        "augment": {"resize": {"size": "0.1MP"}, "crop": 128},
        "optimizer": {"head_lr": 0.05},  # the head is randomly initialised, and has few steps
    },
)
# ReVT's learning rate for SGD: the encoders must stay close enough to be averaged.
_MINI_REVT: SettingsTable = {"optimizer": {"lr": 1e-3}}


BUILTIN_RECIPES: dict[str, SettingsTable] = {
    "fast": build_recipe_table("Start here, on a CPU or a GPU: DINOv2-S", _GENERALIZATION_BASE, _FAST),
    "strong": build_recipe_table(
        "fast with DINOv2-B, for a small GPU; not run at full length", _GENERALIZATION_BASE, _STRONG
    ),
    "best": build_recipe_table(
        "fast with DINOv2-L, for a GPU; not run at full length", _GENERALIZATION_BASE, _BEST
    ),
    "realtime": build_recipe_table(
        "For cameras: a pruned DINOv2-S; needs --teacher", _ADAPTED_DINO, _REALTIME
    ),
    "revt-small": build_recipe_table(
        "ReVT for a CPU: DINOv2-S, three members", _SMALL, _SMALL_DINO, build_members_table(1, 4, 6)
    ),
    "baseline-small": build_recipe_table("One ResNet-18 DeepLabv3+ for a CPU", _SMALL, _SMALL_RESNET),
    "spcnet-small": build_recipe_table(
        "baseline-small with SPC-Net", _SMALL, _SMALL_RESNET, _SHORT_SPCNET, _SMALL_SPCNET
    ),
    "demo": build_recipe_table(
        "ReVT's three members in 'dgseg demo'", _ADAPTED_DINO, _DEMO, build_members_table(1, 4, 6)
    ),
    "revt-r18-small": build_recipe_table(
        "ReVT on three members of baseline-small", _SMALL, _SMALL_RESNET, build_members_table(1, 4, 6)
    ),
    **dict(iter_reduced_comparator_recipes("small", merge_tables(_SMALL, _SMALL_RESNET))),
    "baseline-mini": build_recipe_table("deeplab-r50, scaled down for a CPU", _MINI),
    "baseline-effects-mini": build_recipe_table("baseline-mini with the effects", _MINI, EFFECTS_TABLE),
    "spcnet-mini": build_recipe_table("SPC-Net on baseline-mini", _MINI, _SHORT_SPCNET),
    "revt-mini": build_recipe_table(
        "ReVT on three members of baseline-mini", _MINI, _MINI_REVT, build_members_table(1, 4, 6)
    ),
    **dict(iter_reduced_comparator_recipes("mini", _MINI)),
    **REVT_RECIPES,
    **dict(iter_spcnet_recipes()),
    **dict(iter_comparator_recipes()),
}


STARTER_RECIPES = ("fast", "realtime", "strong", "best")
"""The recommended recipes. The others reproduce the papers or compare methods."""
