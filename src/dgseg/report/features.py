"""Sampling styles and pixel embeddings on a dataset, where a network's methods provide a probe."""

from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from dgseg.augment.geometry import resize_label
from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.data.dataset import LabelledDataset
from dgseg.data.sampling import subsample_evenly
from dgseg.evaluation.findings import BasesRecord, FeatureSamples
from dgseg.inference.predictor import Predictor
from dgseg.inference.transfers import to_image_batch
from dgseg.methods.protocol import Probe, get_methods
from dgseg.models.segmenter import Segmenter

_IMAGE_COUNT = 32
_PIXELS_PER_DATASET = 330
"""The number of sampled embeddings. It is split evenly among the classes, so that rare ones appear."""


def merge_probes(network: Segmenter) -> Probe | None:
    """The styles of the first method that has any, with the prototypes of the first that has any."""
    probes = [method.probe(network) for method in get_methods(network).values()]
    styled = next((probe for probe in probes if probe.style_layer is not None), Probe())
    embedded = next((probe for probe in probes if probe.prototypes is not None), Probe())
    if styled.style_layer is None and embedded.prototypes is None:
        return None
    return styled._replace(prototypes=embedded.prototypes, classes=embedded.classes)


def sample_features(
    probe: Probe, network: Segmenter, predictor: Predictor, dataset: LabelledDataset, is_source: bool
) -> FeatureSamples:
    samples, rng = FeatureSamples(dataset=dataset.name, is_source=is_source), np.random.default_rng(0)
    class_lut = build_class_lut(dataset.classes, predictor.classes)
    pixels_per_class = max(1, _PIXELS_PER_DATASET // len(dataset.classes))
    candidates: defaultdict[int, list[Tensor]] = defaultdict(list)
    for image, label in map(dataset.read, subsample_evenly(dataset.pairs, _IMAGE_COUNT)):
        image, windows = predictor.split_into_tiles(image)
        window = windows[len(windows) // 2]
        styles, embeddings = _run_probe(
            probe, network, to_image_batch([image[window]], predictor.hardware.device)
        )
        if styles:
            samples.styles_before.append(_round_vector(styles[0]))
            samples.styles_after.append(_round_vector(styles[1]))
        if probe.prototypes is not None:
            label = resize_label(label, (len(image), image.shape[1]))[window]
            class_indices = class_lut[resize_label(label, (embeddings.shape[0], embeddings.shape[1]))]
            for index in set(np.unique(class_indices).tolist()) - {IGNORE_INDEX}:
                rows, columns = rng.permutation(np.argwhere(class_indices == index))[:pixels_per_class].T
                candidates[index] += embeddings[rows, columns]
    for index, vectors in sorted(candidates.items()):
        for sample_index in rng.permutation(len(vectors))[:pixels_per_class]:
            samples.embeddings.append(_round_vector(vectors[sample_index]))
            samples.labels.append(index)
    return samples


def extract_bases(probe: Probe) -> BasesRecord:
    return BasesRecord(
        styles=list(map(_round_vector, probe.styles)),
        prototypes=[] if probe.prototypes is None else list(map(_round_vector, probe.prototypes)),
        labels=probe.classes.tolist(),
    )


@torch.inference_mode()
def _run_probe(probe: Probe, network: Segmenter, images: Tensor) -> tuple[list[Tensor], Tensor]:
    """For 1×3×H×W `images`: the styles before and after the probe's layer, and h×w×width embeddings."""
    styles = []

    def record_styles(_layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for features in (inputs[0], output):
            deviation, mean = torch.std_mean(features[0].flatten(1), 1, correction=0)
            styles.append(torch.cat([mean, deviation]))

    with (
        nullcontext() if probe.style_layer is None else probe.style_layer.register_forward_hook(record_styles)
    ):
        return styles, network.outputs(images).embeddings[0].permute(1, 2, 0)


def _round_vector(vector: Tensor) -> list[float]:
    return [float(f"{value:.4g}") for value in vector.tolist()]
