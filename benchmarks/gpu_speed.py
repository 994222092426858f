"""The parts of `gpu_check.py` that time dgseg against `transformers` and timm, in one precision."""

import argparse
import gc
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import count
from types import SimpleNamespace

import numpy as np
import timm
import torch
import training_speed
from gpu_files import Utilisation, get_tiny_overrides
from gpu_runner import check_at_least, record_check, record_errors, record_measurement, skip_if_not_installed
from random_models import build_random_model, build_transformers_segformer, build_yolo, get_head_width
from torch import Tensor, nn
from torch.nn import functional as F
from training_speed import Step, measure_peak_megabytes

import dgseg
from dgseg.data.synthetic_scenes import render_scene
from dgseg.hardware import Hardware, resolve_hardware
from dgseg.methods.protocol import Batch
from dgseg.modelfile.storage import save_model
from dgseg.models.settings import Normalisation
from dgseg.training.step import NetworkTrainer

Work = Callable[[], object]
TIMES_TRANSFORMERS = 2.5
TIMES_TIMM = TIMES_YOLO = 2.0
_WARM_UP_COUNT = 6
"""Enough to capture a CUDA graph."""
_SECONDS = 1.5


class TimmSegmenter(nn.Module):
    """timm's ViT under a linear classifier: B×3×H×W images to B×19×h×w logits."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = timm.create_model(name, dynamic_img_size=True, dynamic_img_pad=True, num_classes=0)
        self.classifier = nn.Conv2d(self.encoder.num_features, 19, 1)

    def forward(self, images: Tensor) -> Tensor:
        (maps,) = self.encoder.forward_intermediates(images, 1, norm=True, intermediates_only=True)
        return self.classifier(maps)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.on_gpu, self.hardware = options.on_gpu, resolve_hardware(options.device)
        self.size = "b2" if self.on_gpu else "b0"
        record_check("precision", "measured", value=self.hardware.precision)

    def recipe(self, name: str) -> dgseg.Recipe:
        recipe = dgseg.Recipe.named(name).resolve_auto_defaults()
        return recipe if self.on_gpu else recipe.changed(get_tiny_overrides(recipe))

    def compare(
        self, title: str, image_count: int, sides: dict[str, Callable[[], Work]], target: float | None = None
    ) -> None:
        """`sides` build dgseg's work and then the peer's, each of which handles `images` images."""
        with record_errors(title):
            rate, peer_rate = (
                self._measure_rate(f"{title}, {name}", sides[name], image_count) for name in sides
            )
            name = f"{title}: speed-up over the peer"
            check_at_least(name, rate / peer_rate, target, self.on_gpu)

    def _measure_rate(self, title: str, build: Callable[[], Work], image_count: int) -> float:
        gc.collect()  # the other side's network
        work, calls = build(), 0
        for _ in range(_WARM_UP_COUNT if self.on_gpu else 1):
            work()
        if self.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        with closing(Utilisation(self.on_gpu)) as busy:
            start_time = time.time()
            while not calls or time.time() - start_time < _SECONDS * self.on_gpu:
                work()
                calls += 1
            if self.on_gpu:
                torch.cuda.synchronize()
            end_time = time.time()
        record_measurement(f"{title}: images/s", rate := calls * image_count / (end_time - start_time))
        record_measurement(f"{title}: peak MB", measure_peak_megabytes(self.hardware.device))
        with record_errors(name := f"{title}: percent busy"):
            record_measurement(name, busy.between(start_time, end_time))
        return rate


def import_transformers() -> None:
    with skip_if_not_installed():
        import_module("transformers")


def time_training(options: argparse.Namespace) -> None:
    bench = Bench(options)
    hardware, segformer = bench.hardware, argparse.Namespace(size=bench.size, compile=False)
    torch.backends.cudnn.benchmark = True  # as in dgseg's own step

    def bind_random_batch(build: Callable[[], Step], size: int, crop: int) -> Work:
        tensors = (
            torch.rand(size, 3, crop, crop),
            torch.randint(19, (size, crop, crop)),
            torch.zeros(size).long(),
        )
        step, batch, index = build(), Batch(*(tensor.to(hardware.device) for tensor in tensors), {}), count()
        return lambda: step(next(index), batch)

    def transformers() -> Step:
        import_transformers()
        return training_speed.build_transformers_step(segformer, hardware)

    for size, crop in ((16, 512), (2, 512)) if bench.on_gpu else ((2, 64),):
        builds = {
            "dgseg": partial(training_speed.build_dgseg_step, segformer, hardware),
            "transformers": transformers,
        }
        sides = {name: partial(bind_random_batch, build, size, crop) for name, build in builds.items()}
        bench.compare(f"SegFormer-{bench.size.upper()}, {size}×{crop}²", size, sides, TIMES_TRANSFORMERS)

    def build_adapter_step(recipe: dgseg.Recipe) -> Step:
        network = build_random_model(recipe).network
        return NetworkTrainer(network, SimpleNamespace(seed=0), recipe, hardware).train_step

    for recipe_name, target in (("fast", TIMES_TIMM), ("strong", None)):
        # LoRA has SoMA's steps without its slow initialisation.
        recipe = bench.recipe(recipe_name).changed({"tuning.adapter": "lora"})
        size, crop = recipe.batch_size, recipe.augment.crop
        builds = {
            "dgseg": partial(build_adapter_step, recipe),
            "timm": partial(build_timm_step, recipe.encoder.name, hardware),
        }
        sides = {name: partial(bind_random_batch, build, size, crop) for name, build in builds.items()}
        bench.compare(f"{recipe_name}, {size}×{crop}²", size, sides, target)


def build_timm_step(name: str, hardware: Hardware) -> Step:
    """Plain fine-tuning of every weight."""
    network = TimmSegmenter(name).to(hardware.device)
    optimizer = torch.optim.AdamW(network.parameters(), 6e-5, fused=True)

    def step(_index: int, batch: Batch) -> None:
        optimizer.zero_grad()
        with hardware.autocast():
            logits = F.interpolate(network(batch.images), batch.labels.shape[-2:], mode="bilinear")
            loss = F.cross_entropy(logits, batch.labels)
        loss.backward()
        optimizer.step()

    return step


def time_inference(options: argparse.Namespace) -> None:
    """From arrays in the host's memory to masks there."""
    bench = Bench(options)
    hardware, size = bench.hardware, (512, 1024) if bench.on_gpu else (64, 128)
    image = np.tile(render_scene("day", 0, (size[0] // 2, size[1] // 2))[0], (2, 2, 1))
    mean, std = torch.tensor([Normalisation().mean, Normalisation().std]).to(hardware.device)[..., None, None]

    def build_prediction(recipe: dgseg.Recipe, image_count: int) -> Work:
        save_model(build_random_model(recipe), file := options.temporary_directory / "timed.safetensors")
        predictor = dgseg.load(file, options.device, hardware.precision, size="native")
        if image_count == 1:
            return partial(predictor.predict, image)
        return partial(predictor.predict_batch, [image] * image_count)

    def build_peer_prediction(forward: Callable[[Tensor], Tensor], image_count: int) -> Work:
        @torch.inference_mode()
        def batch(length: int) -> object:
            images = torch.from_numpy(np.stack([image] * length)).to(hardware.device).permute(0, 3, 1, 2)
            with hardware.autocast():
                logits = forward((images / 255 - mean) / std)
            return F.interpolate(logits, size, mode="bilinear").argmax(1).byte().cpu().numpy()

        length = min(image_count, 8)  # as dgseg's batches of this size
        return lambda: [batch(length) for _ in range(image_count // length)]

    def transformers(image_count: int) -> Work:
        import_transformers()
        network = build_transformers_segformer(bench.size).to(hardware.device).eval()
        return build_peer_prediction(lambda images: network(images).logits, image_count)

    overrides = {"encoder.name": f"mit_{bench.size}", "head.width": get_head_width(bench.size)}
    segformer, strong = dgseg.Recipe.named("baseline-b2", overrides), bench.recipe("strong")
    bulk_count = 64 if bench.on_gpu else 2
    for image_count in (bulk_count, 1):
        sides = {
            "dgseg": partial(build_prediction, segformer, image_count),
            "transformers": partial(transformers, image_count),
        }
        bench.compare(
            f"SegFormer-{bench.size.upper()}, {image_count} per call", image_count, sides, TIMES_TRANSFORMERS
        )
    sides = {
        "dgseg": partial(build_prediction, strong, bulk_count),
        "timm": lambda: build_peer_prediction(
            TimmSegmenter(strong.encoder.name).to(hardware.device).eval(), bulk_count
        ),
    }
    bench.compare(f"strong, {bulk_count} per call", bulk_count, sides)

    def build_yolo_prediction(model_size: str) -> Work:
        with skip_if_not_installed():
            return build_peer_prediction(build_yolo(model_size).to(hardware.device), 1)

    for model_size, target in (("n", TIMES_YOLO), ("s", None)):
        name = f"YOLO26{model_size}-sem"
        sides = {
            "dgseg": partial(build_prediction, bench.recipe("realtime"), 1),
            name: partial(build_yolo_prediction, model_size),
        }
        bench.compare(f"realtime against {name}", 1, sides, target)
