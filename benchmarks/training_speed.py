"""Images per second and peak memory of a SegFormer training step, against `transformers`' network.

    python benchmarks/training_speed.py [--size b2] [--batch 2] [--crop 512] [--device auto] [--compile]

Weights and batches are random, and both sides use fused AdamW at one precision. They alternate, each in its
own process. Peak memory is what the steps add to the built network: on a GPU by PyTorch's count, and on a
CPU the process's.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median
from types import SimpleNamespace

import torch
from random_models import build_random_model, build_transformers_segformer, get_head_width

from dgseg.cli import configure_malloc
from dgseg.hardware import Hardware, resolve_hardware
from dgseg.methods.protocol import Batch
from dgseg.recipes.resolve import resolve_recipe
from dgseg.training.step import NetworkTrainer

WARM_UP_COUNT = 4

Step = Callable[[int, Batch], object]


def build_dgseg_step(options: argparse.Namespace, hardware: Hardware) -> Step:
    recipe = resolve_recipe(
        "baseline-b2",
        {
            "encoder.name": f"mit_{options.size}",
            "head.width": get_head_width(options.size),
            "compile": options.compile,
        },
    )
    return NetworkTrainer(
        build_random_model(recipe).network, SimpleNamespace(seed=0), recipe, hardware
    ).train_step


def build_transformers_step(options: argparse.Namespace, hardware: Hardware) -> Step:
    network = build_transformers_segformer(options.size).to(hardware.device).train()
    optimizer = torch.optim.AdamW(network.parameters(), 6e-5, fused=True)
    forward = torch.compile(network) if options.compile else network

    def step(_index: int, batch: Batch) -> None:
        optimizer.zero_grad()
        with hardware.autocast():
            loss = forward(pixel_values=batch.images, labels=batch.labels).loss
        loss.backward()
        optimizer.step()

    return step


def measure_peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def serve_steps(
    build: Callable[[argparse.Namespace, Hardware], Step], options: argparse.Namespace, pipe: Connection
) -> None:
    """On each request, run some steps, and reply with the seconds per step and the peak memory."""
    configure_malloc()
    hardware = resolve_hardware(options.device, options.precision)
    step, device, side = build(options, hardware), hardware.device, options.crop
    images, labels = torch.rand(options.batch, 3, side, side), torch.randint(19, (options.batch, side, side))
    batch = Batch(images.to(device), labels.to(device), torch.zeros(options.batch).long().to(device), {})
    before, steps = measure_peak_megabytes(device), 1 if device.type == "cpu" else 10
    while pipe.recv():
        start_time = time.perf_counter()
        for index in range(steps):
            step(index, batch)
        if device.type != "cpu":
            torch.accelerator.synchronize()
        pipe.send(((time.perf_counter() - start_time) / steps, measure_peak_megabytes(device) - before))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="b2")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--crop", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    hardware = resolve_hardware(options.device, options.precision)
    gpu_name = f" ({torch.cuda.get_device_name(hardware.device)})" if hardware.device.type == "cuda" else ""
    print(f"SegFormer-{options.size.upper()}, {options.batch}×{options.crop}², on {hardware}{gpu_name}")
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, build in (("transformers", build_transformers_step), ("dgseg", build_dgseg_step)):
        pipes[name], child_pipe = context.Pipe()
        context.Process(target=serve_steps, args=(build, options, child_pipe), daemon=True).start()
        child_pipe.close()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
    for _ in range(WARM_UP_COUNT + options.repeats):
        for name, pipe in pipes.items():
            pipe.send(True)
            results[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    figures = []
    for name, measurements in results.items():
        figures.append(
            (
                options.batch / median(seconds for seconds, _ in measurements[WARM_UP_COUNT:]),
                measurements[-1][1],
            )
        )
        print("{}: {:.2f} images/s, peak {:.0f} MB".format(name, *figures[-1]))
    speed, memory = (dgseg_value / peer_value for peer_value, dgseg_value in zip(*figures, strict=True))
    print(f"{speed:.2f} times the speed, at {memory:.2f} of the memory")


if __name__ == "__main__":
    main()
