"""Rendering colourful fractals from a seed, as the mixing images of PixMix."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.media.images import Pixels

ScalarField = NDArray[np.floating]
"""A side×side array of values in [0, 1], before a colour map is applied."""


def render_fractal(side: int, rng: np.random.Generator) -> Pixels:
    """A side×side×3 Julia set or fractal flame, in random colours."""
    field = _render_julia_set(side, rng) if rng.random() < 0.5 else _render_flame(side, rng)
    stops = rng.uniform(0, 255, (3, rng.integers(3, 9)))
    positions = np.linspace(0, 255, stops.shape[1])
    palette = np.stack([np.interp(np.arange(256), positions, channel) for channel in stops], axis=1)
    return palette.astype(np.uint8)[(field * 255).astype(np.uint8)]


def _render_julia_set(side: int, rng: np.random.Generator) -> ScalarField:
    """Iterate z² + c, and return the log of each orbit's minimum distance to a random line."""
    # On the boundary of the Mandelbrot set's main cardioid, c gives the most intricate sets.
    rotation = np.exp(2j * np.pi * rng.random())
    c = np.complex64((rotation / 2 - rotation**2 / 4) * rng.uniform(0.98, 1.1))
    axis = np.linspace(-1, 1, side)
    view = rng.uniform(0.3, 1.1) * np.exp(2j * np.pi * rng.random())
    z = ((axis[None] + 1j * axis[:, None]) * view + complex(*rng.uniform(-0.4, 0.4, 2))).astype(np.complex64)
    direction, offset = np.complex64(np.exp(2j * np.pi * rng.random())), rng.uniform(-0.5, 0.5)
    min_distance = np.ones((side, side), np.float32)
    for _ in range(rng.integers(10, 30)):
        z = z * z + c
        z[np.abs(z) > 100] = 100  # the orbit has diverged; avoid an overflow
        min_distance = np.minimum(min_distance, np.abs((z * direction).real - offset))
    return _stretch_contrast(np.log(min_distance + 1e-3))


def _render_flame(side: int, rng: np.random.Generator) -> ScalarField:
    """The log density of points under a few random affine maps, each followed by a swirl and a sine."""
    map_count = int(rng.integers(3, 6))
    gains = rng.uniform(0.5, 0.9, map_count) * np.exp(2j * np.pi * rng.random(map_count))
    shears, shifts = (rng.uniform(-limit, limit, (map_count, 2)) @ [1, 1j] for limit in (0.2, 0.8))
    swirls = rng.uniform(-1.5, 1.5, map_count) * (rng.random(map_count) < 0.5)
    points = rng.uniform(-1, 1, (side * side // 8, 2)) @ np.array([1, 1j])
    trajectory = []
    for _ in range(32):
        map_indices = rng.integers(map_count, size=len(points))
        points = gains[map_indices] * points + shears[map_indices] * points.conj() + shifts[map_indices]
        points = points * np.exp(1j * swirls[map_indices] * np.abs(points) ** 2)
        points = 1.5 * (np.sin(points.real / 1.5) + 1j * np.sin(points.imag / 1.5))
        trajectory.append(points)
    cloud = np.concatenate(trajectory[8:])  # the first steps have not reached the attractor
    bin_indices = []
    for values in (cloud.imag, cloud.real):
        low, high = values.min(), values.max()
        bin_indices.append(((values - low) / (high - low + 1e-9) * side).astype(np.int64).clip(0, side - 1))
    density = np.bincount(bin_indices[0] * side + bin_indices[1], minlength=side * side).reshape(side, side)
    return _stretch_contrast(np.log1p(cv2.GaussianBlur(density.astype(np.float32), (0, 0), 0.8)))


def _stretch_contrast(values: ScalarField) -> ScalarField:
    low, high = np.percentile(values, (1, 99))
    return np.clip((values - low) / (high - low + 1e-9), 0, 1)
