"""Latency from image array to mask at 1024×512, against transformers, segmentation_models.pytorch and timm.

    python benchmarks/inference_speed.py [--groups b2 b0 deeplab dinov2] [--repeats 5]

It runs on the CPU. The paths of a group alternate, and medians are reported. Weights are random, and the
SegFormers' are the same on both sides. Freed memory is reused as on dgseg's command line, which helps the
peers most: with glibc's defaults, page faults can double their time.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
from PIL import Image
from random_models import build_random_model, build_transformers_segformer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import dgseg
from dgseg.cli import configure_malloc
from dgseg.data.synthetic_scenes import render_scene
from dgseg.exports.onnx_export import suppress_exporter_output
from dgseg.exports.opsets import DEFAULT_OPSET
from dgseg.exports.runtimes import create_onnxruntime_session
from dgseg.hardware import supports_bf16
from dgseg.modelfile.storage import save_model
from dgseg.models.ops import apply_linear
from dgseg.optional import import_optional
from dgseg.recipes.resolve import resolve_recipe

SIZE = (512, 1024)
CPU = torch.device("cpu")
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
IMAGE = np.asarray(Image.fromarray(render_scene("day", 0)[0]).resize(SIZE[::-1]))

Row = tuple[str, Callable[[], object], float, str | None]
"""A name, a callable, its floating-point operations, and the row to compare with."""


def normalise_image() -> Tensor:
    return ((torch.tensor(IMAGE).permute(2, 0, 1) / 255 - MEAN) / STD)[None].contiguous()


def build_peer_prediction(forward: Callable[[Tensor], Any]) -> Callable[[], object]:
    """As transformers' own post-processing does it."""

    def run() -> object:
        logits = torch.as_tensor(forward(normalise_image()))
        full = logits if logits.shape[2:] == SIZE else F.interpolate(logits, SIZE, mode="bilinear")
        return full.argmax(1)[0].numpy()

    return run


def build_dgseg_prediction(model: Path, **options: str) -> Callable[[], object]:
    predictor = dgseg.load(model, "cpu", **options)
    return lambda: predictor.predict(IMAGE)


def count_flops(work: Callable[[], object]) -> float:
    """Counts the matrix products, convolutions and attention that are executed."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counted = {attention: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)}
    with FlopCounterMode(display=False, custom_mapping=counted) as counter:
        work()
    return counter.get_total_flops()


def count_dgseg_flops(model: Path) -> float:
    predictor = dgseg.load(model, "cpu")
    return count_flops(lambda: predictor.runner(predictor.preprocess(IMAGE)[0]))


class Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).logits


def iter_segformer_rows(size: str, temporary_directory: Path) -> Iterator[Row]:
    peer_network, directory = Logits(build_transformers_segformer(size)).eval(), temporary_directory / size
    peer_network.network.save_pretrained(directory)
    peer_flops, dgseg_flops = (
        count_flops(lambda: peer_network(normalise_image())),
        count_dgseg_flops(directory),
    )
    yield "transformers, fp32", build_peer_prediction(peer_network), peer_flops, None
    yield "dgseg, fp32", build_dgseg_prediction(directory), dgseg_flops, "transformers, fp32"
    if size != "b2":
        return
    if supports_bf16(CPU):
        yield (
            "dgseg, bf16",
            build_dgseg_prediction(directory, precision="bf16"),
            dgseg_flops,
            "transformers, fp32",
        )
    with suppress_exporter_output():
        graph = torch.onnx.export(
            peer_network, (normalise_image(),), opset_version=DEFAULT_OPSET, verbose=False
        ).model_proto
    session = create_onnxruntime_session(graph.SerializeToString(), CPU)
    core = import_optional("openvino", "openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(core.read_model(graph.SerializeToString()), "CPU", settings)
    peer_runs = {
        "onnxruntime": lambda images: session.run(None, {graph.graph.input[0].name: images.numpy()})[0],
        "openvino": lambda images: compiled(images.numpy())[0],
    }
    for seed in range(2):
        Image.fromarray(render_scene("day", seed)[0]).save(temporary_directory / f"{seed}.png")
    fp32_path, int8_path = temporary_directory / "fp32.onnx", temporary_directory / "int8.onnx"
    for file, int8 in ((fp32_path, None), (int8_path, temporary_directory)):
        dgseg.export(directory, file, size="1024x512", int8=int8)
    for runtime, run in peer_runs.items():
        yield (
            f"transformers export, {runtime}, fp32",
            build_peer_prediction(run),
            peer_flops,
            "transformers, fp32",
        )
        yield (
            f"dgseg export, {runtime}, fp32",
            build_dgseg_prediction(fp32_path, runtime=runtime),
            dgseg_flops,
            f"transformers export, {runtime}, fp32",
        )
        yield (
            f"dgseg export, {runtime}, INT8",
            build_dgseg_prediction(int8_path, runtime=runtime),
            dgseg_flops,
            "transformers, fp32",
        )
    if supports_bf16(CPU):
        for title, file in (("bf16", fp32_path), ("INT8 and bf16", int8_path)):
            yield (
                f"dgseg export, openvino, {title}",
                build_dgseg_prediction(file, runtime="openvino", precision="bf16"),
                dgseg_flops,
                "transformers, fp32",
            )


def save_random_model(recipe: str, encoder: str, temporary_directory: Path) -> Path:
    save_model(
        build_random_model(resolve_recipe(recipe, {"encoder.name": encoder})),
        temporary_directory / f"{encoder}.safetensors",
    )
    return temporary_directory / f"{encoder}.safetensors"


def iter_deeplab_rows(temporary_directory: Path) -> Iterator[Row]:
    """Both are separable DeepLabv3+ at stride 16.

    dgseg's head is larger, so the weights differ.
    """
    peer_network = smp.DeepLabV3Plus("resnet50", encoder_weights=None, classes=19).eval()
    file = save_random_model("baseline-small", "resnet50", temporary_directory)
    yield (
        "smp, fp32",
        build_peer_prediction(peer_network),
        count_flops(lambda: peer_network(normalise_image())),
        None,
    )
    yield "dgseg, fp32", build_dgseg_prediction(file), count_dgseg_flops(file), "smp, fp32"


def iter_dinov2_rows(temporary_directory: Path) -> Iterator[Row]:
    """timm's side is the encoder's forward pass alone."""
    images = torch.rand(1, 3, 518, 1022)
    for size in ("small", "base"):
        peer_network = timm.create_model(f"vit_{size}_patch14_dinov2", dynamic_img_size=True).eval()
        file = save_random_model("revt-small", f"vit_{size}_patch14_dinov2", temporary_directory)
        work = count_dgseg_flops(file)
        yield (
            f"timm, {size}, fp32",
            lambda peer_network=peer_network: peer_network.forward_features(images),
            work,
            None,
        )
        yield f"dgseg, {size}, fp32", build_dgseg_prediction(file), work, f"timm, {size}, fp32"


def measure_seconds(work: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    work()
    return time.perf_counter() - start_time


def measure_matmul_rate() -> float:
    """The best fp32 rate of PyTorch's two CPU libraries."""
    matrix = torch.rand(2048, 2048)
    products = (lambda: matrix @ matrix, lambda: apply_linear(matrix, matrix, None))
    return 2 * 2048**3 / min(measure_seconds(product) for product in products for _ in range(8))


GROUPS = {
    "b2": lambda temporary_directory: iter_segformer_rows("b2", temporary_directory),
    "b0": lambda temporary_directory: iter_segformer_rows("b0", temporary_directory),
    "deeplab": iter_deeplab_rows,
    "dinov2": iter_dinov2_rows,
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    configure_malloc()
    rate = measure_matmul_rate()
    print(f"{torch.get_num_threads()} threads multiply fp32 matrices at {rate / 1e9:.0f} GFLOP/s\n")
    print(
        "| network | path | ms | speed-up | baseline | GFLOP | fraction of matmul rate |\n" + "|---" * 7 + "|"
    )
    for group in options.groups:
        with tempfile.TemporaryDirectory() as temporary_directory:
            rows = list(GROUPS[group](Path(temporary_directory)))
            rounds = [[measure_seconds(work) for _, work, _, _ in rows] for _ in range(options.repeats + 1)]
        times = {
            row[0]: median(durations)
            for row, durations in zip(rows, zip(*rounds[1:], strict=True), strict=True)
        }
        for name, _, work, against in rows:
            ratio = f"{times[against] / times[name]:.2f}×" if against else ""
            cells = f"{ratio} | {against or ''} | {work / 1e9:.0f} | {work / times[name] / rate:.0%}"
            print(f"| {group} | {name} | {times[name] * 1000:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
