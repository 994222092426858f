"""Making a ViT smaller: pruning before training, and rounding its weights after it."""

import numpy as np
import torch
from timm.layers import LayerScale
from torch import nn

from dgseg.inference.transfers import to_image_batch
from dgseg.modelfile.build import build_encoder
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.pretrained import PretrainedWeights
from dgseg.modelfile.tensors import StateDict
from dgseg.models.pruning import prune_vit
from dgseg.models.segmenter import Segmenter
from dgseg.models.timm_encoders import VitEncoder, resize_to_patch_multiple
from dgseg.recipes.recipe import Recipe
from dgseg.training.data import TrainingData
from dgseg.training.samples import TrainingSamples
from dgseg.training.seeds import fork_rng

_TOKEN_COUNT, _MAX_CROP_COUNT = 8192, 128
"""The pruning is fitted on about this many tokens, from at most this many crops."""


def prune_encoder(
    weights: PretrainedWeights, config: ModelConfig, recipe: Recipe, data: TrainingData
) -> StateDict:
    """Return `weights` pruned to the encoder of `config`, on source and unlabelled crops."""
    with fork_rng(torch.device("cpu")):
        encoder, pruned = build_encoder(weights.layout).eval(), build_encoder(config.architecture.encoder)
    assert isinstance(encoder, VitEncoder) and isinstance(pruned, VitEncoder)
    encoder.load_state_dict(weights.tensors)
    samples = TrainingSamples(data, recipe, recipe.members.presets[0], config.normalisation, [], recipe.seed)
    tokens_per_crop = max(1, recipe.augment.crop // encoder.strides[0]) ** 2
    crops = []
    for position in range(min(_MAX_CROP_COUNT, _TOKEN_COUNT // tokens_per_crop + 2)):
        sample = samples[position]
        crops.append(sample["unlabelled"][0] if position % 2 and sample["unlabelled"] else sample["image"])
    images = torch.as_tensor(
        to_image_batch([np.ascontiguousarray(crop) for crop in crops], torch.device("cpu"))
    )
    mean, std = (
        torch.tensor(values).view(3, 1, 1) for values in (config.normalisation.mean, config.normalisation.std)
    )
    images = resize_to_patch_multiple((images - mean) / std, encoder.strides[0], encoder.downsample_factor)
    prune_vit(encoder.network, pruned.network, images)
    return pruned.state_dict()


@torch.no_grad()
def round_encoder_weights(network: Segmenter) -> None:
    """Round a ViT's linear layers to fp16 values, as they are once LayerScale is folded into them."""
    if not isinstance(network.encoder, VitEncoder):
        return
    for block in network.encoder.network.blocks:
        for name, layer in block.named_modules():
            if isinstance(layer, nn.Linear):
                layer_scale = getattr(block, {"attn.proj": "ls1", "mlp.fc2": "ls2"}.get(name, ""), None)
                scale = layer_scale.gamma[:, None] if isinstance(layer_scale, LayerScale) else 1.0
                rounded = (layer.weight * scale).half().float() / scale
                layer.weight.copy_(rounded.where(rounded.isfinite(), layer.weight))
