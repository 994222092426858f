"""Prefetching this rank's samples of every batch, and moving them to the device."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from functools import partial
from itertools import pairwise
from typing import Any

import cv2
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from dgseg import processes
from dgseg.errors import DgsegError
from dgseg.messages import Message
from dgseg.methods.protocol import Batch, PseudoLabels, Unlabelled
from dgseg.signals import STOP_SIGNALS
from dgseg.threads import get_default_worker_count, get_start_method
from dgseg.training.samples import TrainingSamples

_SHUTDOWN_GRACE_SECONDS = 1800
_CHUNK_PIXELS, _MAX_CHUNK_LENGTH = 2**20, 8
"""A worker sends several small batches at once, since each transfer costs about as much as a GPU step."""


def split_range_evenly(size: int, count: int) -> list[range]:
    """Split `range(size)` into `count` consecutive ranges, which keeps the sources balanced in them."""
    return [
        range(start, stop) for start, stop in pairwise(size * index // count for index in range(count + 1))
    ]


class _ChunkDataset(Dataset[tuple[dict[str, Any] | None, str]]):
    """Maps a range of steps to this rank's collated samples of those steps, and an error message.

    The samples stop before the first step that cannot be loaded. The error is returned as a value,
    because one that is raised in a worker arrives wrapped in a traceback.
    """

    def __init__(self, samples: TrainingSamples, batch_size: int, indices: range) -> None:
        self.samples, self.batch_size, self.indices = samples, batch_size, indices

    def __getitem__(self, steps: range) -> tuple[dict[str, Any] | None, str]:
        loaded, message = [], Message()
        try:
            for step in steps:
                loaded += [self.samples[step * self.batch_size + index] for index in self.indices]
        except DgsegError as error:
            message = Message(error)
        except OSError as error:
            message = Message(f"{error.filename} cannot be opened ({error.strerror}). Restore it.")
        return default_collate(loaded) if loaded else None, message


def iter_batches(
    samples: TrainingSamples, steps: range, batch_size: int, device: torch.device, worker_count: int
) -> Generator[Batch, None, None]:
    """Yield this rank's part of the global batch of `batch_size`. A negative `worker_count` is automatic."""
    indices = split_range_evenly(batch_size, processes.get_world_size())[processes.get_rank()]
    if worker_count < 0:
        worker_count = get_default_worker_count(device.type)
    start_method = get_start_method()
    chunk_length = 1
    if worker_count:
        batch_pixels = len(indices) * samples.augmentation.settings.crop**2
        chunk_length = max(
            1, min(_CHUNK_PIXELS // batch_pixels, _MAX_CHUNK_LENGTH, len(steps) // worker_count)
        )
        if start_method == "fork":
            samples.preload(len(steps) * len(indices))
    loader = DataLoader(
        _ChunkDataset(samples, batch_size, indices),
        batch_size=None,
        sampler=(steps[start : start + chunk_length] for start in range(0, len(steps), chunk_length)),
        num_workers=worker_count,
        multiprocessing_context=start_method if worker_count else None,
        worker_init_fn=partial(_init_worker, Image.MAX_IMAGE_PIXELS),
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # otherwise the loader advances the generator that dropout uses
    )
    has_started = False
    try:
        for collated, message in loader:
            has_started = True
            if collated:
                chunk = _move_to_device(collated, device)
                for start in range(0, len(chunk.images), len(indices)):
                    yield chunk.select(slice(start, start + len(indices)))
            if message:
                raise DgsegError(message)
    except (BrokenPipeError, RuntimeError) as error:
        has_exited = isinstance(error, BrokenPipeError) or "exited unexpectedly" in str(error)
        if has_exited and start_method == "spawn" and not has_started:
            raise DgsegError(
                "The loader workers exited at start-up. They import the main script again, so put its "
                """training calls under 'if __name__ == "__main__":', or set 'workers' to 0."""
            ) from None
        raise


def exit_if_bootstrapping_worker() -> None:
    """End a spawned worker whose import of an unguarded main script would start the training again."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(1)


def _move_to_device(collated: dict[str, Any], device: torch.device) -> Batch:
    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=device.type == "cuda")

    def to_images(pixels: Tensor) -> Tensor:
        return move(pixels).permute(0, 3, 1, 2) / 255

    views = {name: to_images(view) for name, view in collated["views"].items()}
    labels, references = move(collated["label"]).long(), tuple(map(to_images, collated["references"]))
    unlabelled = pseudo_labels = None
    if collated["unlabelled"]:
        weak, strong, valid, *teacher_maps = collated["unlabelled"]
        unlabelled = Unlabelled(to_images(weak), to_images(strong), move(valid))
        if teacher_maps:
            pseudo_labels = PseudoLabels(move(teacher_maps[0]).long(), move(teacher_maps[1]) / 255)
    images, domains = to_images(collated["image"]), move(collated["domain"])
    unannotated = move(collated["unannotated_classes"]) if "unannotated_classes" in collated else None
    return Batch(images, labels, domains, views, references, unlabelled, pseudo_labels, unannotated)


def _init_worker(max_image_pixels: int | None, _worker: int) -> None:
    """Ignore stop signals: they reach all processes, and a dead worker would abort the current step."""
    gc.freeze()  # finalising the parent's garbage, such as CUDA objects, can abort a forked worker
    Image.MAX_IMAGE_PIXELS = max_image_pixels  # a spawned worker does not inherit it
    cv2.setNumThreads(0)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    if hasattr(signal, "alarm"):  # Windows has neither alarms nor a SIGTERM that can be caught
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_SHUTDOWN_GRACE_SECONDS))


def _exit_with_parent() -> None:
    """Exit when the training process ends. PyTorch's watchdog can miss a killed parent."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
