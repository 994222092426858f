"""Networks with random weights for the timing benchmarks."""

import os

from torch import nn

from dgseg.data.classes import assign_class_colours
from dgseg.data.formats.street_labels import CLASSES_19
from dgseg.modelfile.build import ConfiguredModel, build_network
from dgseg.modelfile.config import Architecture, ModelConfig, Provenance
from dgseg.models.settings import MIT_SHAPES, EncoderLayout
from dgseg.recipes.recipe import Recipe


def build_random_model(recipe: Recipe, classes: tuple[str, ...] = CLASSES_19) -> ConfiguredModel:
    encoder = EncoderLayout(**recipe.encoder.model_dump(exclude={"weights"}))
    config = ModelConfig(
        architecture=Architecture(encoder=encoder, head=recipe.head, methods=recipe.methods, domains=2),
        classes=classes,
        colours=assign_class_colours(classes),
        provenance=Provenance(made_by="train"),
    )
    return ConfiguredModel(build_network(config), config)


def get_head_width(size: str) -> int:
    return 256 if size in ("b0", "b1") else 768


def build_transformers_segformer(size: str) -> nn.Module:
    """`transformers`' SegFormer of a size such as "b2", with that size's default head."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    shape = MIT_SHAPES[f"mit_{size}"]
    config = SegformerConfig(
        hidden_sizes=list(shape.widths),
        depths=list(shape.depths),
        decoder_hidden_size=get_head_width(size),
        id2label=dict(enumerate(CLASSES_19)),
    )
    return SegformerForSemanticSegmentation(config)


def build_yolo(size: str, class_count: int = len(CLASSES_19)) -> nn.Module:
    """Ultralytics' YOLO26-sem of a size such as "n", fused for inference. It is AGPL, and only a peer."""
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics.nn.tasks import SemanticSegmentationModel

    network = SemanticSegmentationModel(f"yolo26{size}-sem.yaml", nc=class_count, verbose=False)
    return network.eval().fuse(verbose=False)
