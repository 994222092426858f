"""Host-device copies that minimise CUDA synchronisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgseg.inference.arrays import Array, Device, get_namespace
from dgseg.media.images import Pixels


def copy_to_device(arrays: Sequence[NDArray[Any]], device: Device) -> Array:
    """Stack `arrays` of one shape and dtype on `device`. A GPU receives them from pinned memory."""
    if isinstance(device, str):
        return np.stack(arrays)
    torch, is_cuda, first = get_namespace(device), device.type == "cuda", arrays[0]
    dtype = getattr(torch, first.dtype.name)
    stacked = torch.empty(len(arrays), *first.shape, dtype=dtype, device="cpu", pin_memory=is_cuda)
    np.stack(arrays, out=stacked.numpy())
    return stacked.to(device, non_blocking=is_cuda)


def to_image_batch(images: Sequence[Pixels], device: Device) -> Array:
    """H×W×3 `images` as B×3×H×W in [0, 1] on `device`. They are transferred as uint8."""
    return to_float_images(copy_to_device(images, device))


def to_float_images(pixels: Array) -> Array:
    """B×H×W×3 bytes to B×3×H×W floats in [0, 1]."""
    if isinstance(pixels, np.ndarray):
        return np.divide(np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)), 255, dtype=np.float32)
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def copy_to_host(tensors: Sequence[Array], device: Device) -> list[NDArray[Any]]:
    """Copy `tensors` to NumPy arrays, with a single CUDA synchronisation."""
    if isinstance(device, str):
        return list(map(np.asarray, tensors))
    if device.type != "cuda":
        return [tensor.cpu().numpy() for tensor in tensors]
    pinned = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    get_namespace(device).cuda.current_stream(device).synchronize()
    # Masks that a caller keeps must not hold pinned memory.
    return [tensor.numpy().copy() for tensor in pinned]
