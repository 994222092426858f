"""The part of `gpu_check.py` that times a click in `dgseg label`, with a SAM 2.1 of random weights."""

import argparse
import time
from pathlib import Path
from statistics import median
from unittest import SkipTest

import torch
from gpu_runner import record_measurement

import dgseg


def save_random_sam(directory: Path, side: int) -> None:
    """Save SAM 2.1 tiny, which is `Sam2Config`'s default, for inputs of `side`×`side` pixels."""
    try:
        from transformers import Sam2Config, Sam2Model
    except ImportError as error:
        raise SkipTest(f"SAM 2 is not available: {error}") from None
    vision_config = {
        "backbone_config": {"model_type": "sam2_hiera_det_model", "image_size": [side, side]},
        "backbone_feature_sizes": [[side // stride] * 2 for stride in (4, 8, 16)],
    }
    torch.manual_seed(0)
    config = Sam2Config(vision_config=vision_config, prompt_encoder_config={"image_size": side})
    Sam2Model(config).save_pretrained(directory)


def time_clicks(options: argparse.Namespace) -> None:
    """An image's first click also decodes and embeds it. The first image, which loads SAM, is left out."""
    root = options.temporary_directory
    save_random_sam(root / "sam", 1024 if options.on_gpu else 128)
    images = [root / f"scored/images/{index}.png" for index in range(6 if options.on_gpu else 2)]
    project_options = {"sam": root / "sam", "encoder_weights": "random", "device": options.device}
    milliseconds, sources = [], set()
    with dgseg.LabelProject(root / "labels", images, classes=["road", "car"], **project_options) as project:
        for image in images:
            milliseconds.append([])
            for offset in range(5, 60, 10):
                start_time = time.perf_counter()
                proposals = project.propose(image.stem, [(2 * offset, offset)])
                milliseconds[-1].append(1000 * (time.perf_counter() - start_time))
                sources |= {proposal.source for proposal in proposals}
    if "sam" not in sources:
        raise RuntimeError(f"Expected proposals from SAM, got the sources {sorted(sources)}.")
    record_measurement("an image's first click: ms", median(clicks[0] for clicks in milliseconds[1:]))
    record_measurement("a later click: ms", median(ms for clicks in milliseconds[1:] for ms in clicks[1:]))
