"""Drawing tools that need no network: a brush, polygons, and a stroke that follows a line in the image."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, map_coordinates
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from dgseg.errors import DgsegError
from dgseg.labelling.records import BoolMask, Point
from dgseg.media.images import Pixels

FloatArray = NDArray[np.float32]

_MAX_COORDINATE = 2**20
_MAX_WIDTH = 4096
_SUBPIXEL_BITS = 4
_RIDGE_SIGMAS = (1.4, 2.8, 5.6)
_GRADIENT_WEIGHT = 1.5
_MAX_NODE_COUNT = 60_000
"""A larger search area is first searched at a lower resolution."""
_MAX_SEARCH_PIXELS = 2**22
"""A larger search area is downsampled."""
_PROFILE_RADIUS = 16
_EDGE_LEVEL = 0.45
"""A line ends at this fraction of its contrast. Outlines in CrackForest lie outside the half maximum."""
_WIDTH_SIGMA = 10.0
"""The length along a line, in pixels, over which its width is averaged."""


def validate_points(name: str, points: Sequence[Point], min_count: int) -> NDArray[np.float64]:
    """Returns them as an N×2 array."""
    try:
        array = np.array(points, np.float64).reshape(len(points), 2)
        if len(array) >= min_count and (np.abs(array) <= _MAX_COORDINATE).all():
            return array
    except (TypeError, ValueError):
        pass
    raise DgsegError(f"'{name}' must be a list of at least {min_count} finite (x, y), got {points!r:.80}.")


def validate_inside(points: NDArray[np.float64], size: tuple[int, int]) -> NDArray[np.intp]:
    """Returns the N×2 pixel (x, y) of each point."""
    for x, y in points:
        if not (0 <= x < size[1] and 0 <= y < size[0]):
            raise DgsegError(f"The point ({x:g}, {y:g}) is outside the image of {size[1]}×{size[0]} pixels.")
    return points.astype(np.intp)


def draw_polygon(size: tuple[int, int], vertices: Sequence[Point]) -> BoolMask:
    mask = np.zeros(size, np.uint8)
    fixed_point = np.rint(validate_points("vertices", vertices, 3) * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.fillPoly(mask, [fixed_point], (1,), shift=_SUBPIXEL_BITS)
    return mask.view(bool)


def draw_stroke(size: tuple[int, int], points: Sequence[Point], width: float) -> BoolMask:
    """The pixels whose centres are within `width / 2` of the polyline. OpenCV's thick lines are wider."""
    if not 0 < width <= _MAX_WIDTH:
        raise DgsegError(f"Expected 0 < 'width' <= {_MAX_WIDTH}, got {width}.")
    vertices = validate_points("points", points, 1)
    return _draw_polyline(size, vertices, np.full(len(vertices), width))


def _draw_polyline(
    size: tuple[int, int], vertices: NDArray[np.float64], widths: NDArray[np.float64]
) -> BoolMask:
    """The segment that starts at each of the N×2 (x, y) `vertices` has that vertex's width."""
    mask, ends = np.zeros(size, bool), vertices[1:] if len(vertices) > 1 else vertices
    radii = np.maximum(widths / 2, math.sqrt(0.5) if len(vertices) == 1 else 0.5).tolist()
    for start, end, radius in zip(vertices, ends, radii, strict=False):
        low = np.clip(np.floor(np.minimum(start, end) - radius), 0, size[::-1]).astype(int)
        high = np.clip(np.ceil(np.maximum(start, end) + radius) + 1, 0, size[::-1]).astype(int)
        x = (np.arange(low[0], high[0]) - start[0]).astype(np.float32)[None]
        y = (np.arange(low[1], high[1]) - start[1]).astype(np.float32)[:, None]
        dx, dy = (end - start).tolist()
        along = np.clip((x * dx + y * dy) / max(dx**2 + dy**2, 1e-9), 0, 1)
        mask[low[1] : high[1], low[0] : high[0]] |= np.hypot(x - along * dx, y - along * dy) <= radius
    return mask


def trace_stroke(image: Pixels, start: Point, end: Point, width: float | None) -> BoolMask:
    """The stroke along the dark or bright line that joins two points, as a minimal path on a ridge filter."""
    size = len(image), image.shape[1]
    ends = validate_inside(validate_points("start, end", [start, end], 2), size)
    margin = int(_PROFILE_RADIUS + 8 + 0.3 * math.dist(*ends))
    origin, (right, bottom) = np.maximum(ends.min(0) - margin, 0), ends.max(0) + margin + 1
    grey = cv2.cvtColor(image[origin[1] : bottom, origin[0] : right], cv2.COLOR_RGB2GRAY)
    stride = math.ceil(math.sqrt(grey.size / _MAX_SEARCH_PIXELS))
    grey = _pool(grey.astype(np.float32), stride).mean((1, 3))
    local_ends = (ends - origin)[:, ::-1] // stride

    dark, bright = _compute_ridge_strengths(grey)
    scale = max(float(np.sqrt(np.mean(dark**2 + bright**2))), 1e-3)
    paths = [_find_path(1 / (0.5 + ridge / scale) ** 2, local_ends) for ridge in (dark, bright)]
    is_dark = paths[0][1] <= paths[1][1]
    path = gaussian_filter1d(paths[0 if is_dark else 1][0].astype(np.float64), 1.0, axis=0, mode="nearest")
    vertices = (path[:, ::-1] + 0.5) * stride - 0.5 + origin
    if width is not None:
        return draw_stroke(size, vertices.tolist(), width)
    return _draw_polyline(size, vertices, stride * _measure_widths(-grey if is_dark else grey, path))


def compute_hessian_eigenvalues(blurred: MatLike, sigma: float) -> tuple[FloatArray, FloatArray]:
    """The scale-normalised larger and smaller eigenvalue at each pixel. A dark line has a large first one.

    `blurred` is an H×W float32 image after a Gaussian blur with `sigma`.
    """
    xx, yy, xy = (
        cv2.Sobel(blurred, cv2.CV_32F, dx, dy, scale=sigma**2 / 4) for dx, dy in ((2, 0), (0, 2), (1, 1))
    )
    mean, deviation = (xx + yy) / 2, cv2.magnitude((xx - yy) / 2, xy)
    return np.asarray(mean + deviation, np.float32), np.asarray(mean - deviation, np.float32)


def _compute_ridge_strengths(grey: FloatArray) -> tuple[FloatArray, FloatArray]:
    """For dark and for bright lines. The other eigenvalue suppresses blobs, and the gradient step edges."""
    dark, bright = np.zeros_like(grey), np.zeros_like(grey)
    for sigma in _RIDGE_SIGMAS:
        blurred = cv2.GaussianBlur(grey, (0, 0), sigma)
        larger, smaller = compute_hessian_eigenvalues(blurred, sigma)
        dx, dy = (cv2.Sobel(blurred, cv2.CV_32F, *order, scale=sigma / 8) for order in ((1, 0), (0, 1)))
        slope = _GRADIENT_WEIGHT * cv2.magnitude(dx, dy)
        np.maximum(dark, larger - 0.5 * np.abs(smaller) - slope, out=dark)
        np.maximum(bright, -smaller - 0.5 * np.abs(larger) - slope, out=bright)
    return dark, bright


def _pool(values: FloatArray, stride: int) -> FloatArray:
    """H×W as h×stride×w×stride blocks."""
    padded = np.pad(values, [(0, -side % stride) for side in values.shape], mode="edge")
    return padded.reshape(len(padded) // stride, stride, -1, stride)


def _find_path(cost: FloatArray, ends: NDArray[np.intp]) -> tuple[NDArray[np.intp], float]:
    """The N×2 (row, column) of the cheapest 8-connected path between two `ends`, and its cost."""
    is_node = np.ones(cost.shape, bool)
    if (stride := math.ceil(math.sqrt(cost.size / _MAX_NODE_COUNT))) > 1:
        blocks = _pool(cost, stride)
        coarse_cost = (blocks.min(1).mean(2) + blocks.min(3).mean(1)) / 2
        corridor = np.zeros(coarse_cost.shape, np.uint8)
        corridor[*_find_path(coarse_cost, ends // stride)[0].T] = 1
        corridor = np.asarray(cv2.dilate(corridor, np.ones((5, 5), np.uint8)))
        is_node = corridor.repeat(stride, 0).repeat(stride, 1)[: len(cost), : cost.shape[1]].astype(bool)
    rows, columns = np.nonzero(is_node)
    indices = np.full((len(cost) + 2, cost.shape[1] + 2), -1, np.int32)
    indices[rows + 1, columns + 1] = np.arange(len(rows))
    node_costs, sources, targets, weights = cost[rows, columns], [], [], []
    for down, right in ((0, 1), (1, -1), (1, 0), (1, 1)):
        neighbours = indices[rows + 1 + down, columns + 1 + right]
        sources.append(np.flatnonzero(neighbours >= 0).astype(np.int32))
        targets.append(neighbours[sources[-1]])
        weights.append((node_costs[sources[-1]] + node_costs[targets[-1]]) * math.hypot(down, right))
    edges = np.concatenate(weights), (np.concatenate(sources), np.concatenate(targets))
    first, last = indices[*(ends + 1).T]
    graph = coo_array(edges, shape=(len(rows), len(rows))).tocsr()
    distances, predecessors = dijkstra(graph, directed=False, indices=first, return_predecessors=True)
    nodes = [last]
    while nodes[-1] != first:
        nodes.append(predecessors[nodes[-1]])
    return np.stack([rows[nodes], columns[nodes]], 1), float(distances[last])


def _measure_widths(brightness: FloatArray, path: NDArray[np.float64]) -> NDArray[np.float64]:
    """The width of a bright line at each point of the N×2 `path`, from its profile across the path."""
    if len(path) < 2:
        return np.ones(1)
    tangents = np.gradient(gaussian_filter1d(path, 3.0, axis=0, mode="nearest"), axis=0)
    normals = tangents[:, ::-1] * (1, -1) / np.maximum(np.hypot(*tangents.T), 1e-9)[:, None]
    step = 0.25
    offsets = np.arange(-_PROFILE_RADIUS, _PROFILE_RADIUS + step, step)
    coordinates = path.T[:, :, None] + normals.T[:, :, None] * offsets
    profiles = map_coordinates(brightness, coordinates, order=1, mode="nearest")
    profiles = gaussian_filter1d(profiles, _WIDTH_SIGMA, axis=0)
    centre, widths = len(offsets) // 2, np.full(len(path), -step)
    for sides in (profiles[:, centre:], profiles[:, centre::-1]):
        surround = np.quantile(sides, 0.25, axis=1, keepdims=True)
        widths += step * np.argmax(sides <= surround + _EDGE_LEVEL * (sides[:, :1] - surround), axis=1)
    return np.clip(widths, 1.0, max(1.0, 2 * np.median(widths)))  # a profile may run along a branch
