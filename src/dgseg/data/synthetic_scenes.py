"""Synthetic street scenes with exact labels, rendered from a seed in one source and three target styles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from dgseg.media.images import Pixels

SCENE_CLASS_NAMES = ("sky", "building", "road", "sidewalk", "vegetation", "vehicle", "person", "pole", "sign")

Rgb = ArrayLike
"""Red, green and blue."""
_ScenePoint = tuple[float, float]

_SUPERSAMPLING = 3
_CAMERA_HEIGHT = 1.6
_ROAD_EDGE, _SIDEWALK_EDGE = 4.0, 7.0
_FAR_DISTANCE = 200.0


@dataclass(frozen=True)
class SceneStyle:
    zenith: Rgb = (70, 135, 225)
    horizon: Rgb = (175, 210, 245)
    light: Rgb = (1, 1, 1)
    leaves: Rgb = (45, 100, 45)
    ground: Rgb = (180, 175, 165)
    windows: Rgb = (70, 95, 125)
    haze: float = 0.0
    """The extinction coefficient, per metre."""
    texture: float = 0.03
    noise: float = 0.0


SCENE_STYLES = {
    "day": SceneStyle(),
    "dusk": SceneStyle(
        (60, 45, 110), (250, 150, 80), (0.7, 0.5, 0.5), windows=(360, 420, 240), texture=0.1, noise=5
    ),
    "fog": SceneStyle((185, 190, 195), (205, 207, 210), (0.8, 0.83, 0.86), haze=0.04, texture=0.1, noise=4),
    "winter": SceneStyle(
        (150, 160, 180),
        (220, 225, 232),
        (0.9, 0.95, 1.05),
        (150, 120, 90),
        (245, 245, 245),
        texture=0.2,
        noise=9,
    ),
}
SOURCE_STYLE = "day"


class _Canvas:
    """Renders colour, class and distance buffers. World coordinates are (x right, y up, z forward) metres."""

    def __init__(self, height: int, width: int, rng: np.random.Generator) -> None:
        self.image = np.zeros((height, width, 3), np.float32)
        self.label = np.zeros((height, width), np.uint8)
        self.distance = np.zeros((height, width), np.float32)
        self.vanishing_point = (width * rng.uniform(0.35, 0.65), height * rng.uniform(0.45, 0.58))
        self.camera_offset = rng.uniform(-2, 2)
        self.focal_length = 0.6 * width

    def draw_polygon(self, name: str, colour: Rgb, vertices: Sequence[tuple[float, float, float]]) -> None:
        x, y, z = np.array(vertices, np.float64).T
        columns = self.vanishing_point[0] + self.focal_length * (x - self.camera_offset) / z
        rows = self.vanishing_point[1] - self.focal_length * (y - _CAMERA_HEIGHT) / z
        contour = [np.stack([columns, rows], axis=1).round().astype(np.int32)]
        cv2.fillPoly(self.image, contour, np.asarray(colour).tolist())
        cv2.fillPoly(self.label, contour, (SCENE_CLASS_NAMES.index(name),))
        cv2.fillPoly(self.distance, contour, (z.mean(),))

    def draw_billboard(
        self, name: str, colour: Rgb, position: _ScenePoint, contour: Sequence[_ScenePoint]
    ) -> None:
        """Draw a shape that faces the camera, at the ground `position` (x, z)."""
        self.draw_polygon(name, colour, [(position[0] + x, y, position[1]) for x, y in contour])

    def draw_ground_rectangle(
        self, name: str, colour: Rgb, x_range: _ScenePoint, z_range: _ScenePoint
    ) -> None:
        self.draw_polygon(name, colour, [(x, 0, z) for x, z in _make_rectangle(x_range, z_range)])

    def draw_wall(self, colour: Rgb, x: float, z_range: _ScenePoint, y_range: _ScenePoint) -> None:
        """Draw a rectangle on a facade that is parallel to the street."""
        self.draw_polygon("building", colour, [(x, y, z) for z, y in _make_rectangle(z_range, y_range)])


def _make_rectangle(first: _ScenePoint, second: _ScenePoint) -> list[_ScenePoint]:
    return [(first[0], second[0]), (first[1], second[0]), (first[1], second[1]), (first[0], second[1])]


def _make_disc(x: float, y: float, radius: float, vertex_count: int = 16) -> list[_ScenePoint]:
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    return [(x + radius * np.sin(angle), y + radius * np.cos(angle)) for angle in angles]


def _draw_ground(canvas: _Canvas, style: SceneStyle, rng: np.random.Generator) -> None:
    asphalt = np.multiply((90, 90, 95), rng.uniform(0.8, 1.2))
    canvas.draw_ground_rectangle(
        "vegetation", style.leaves, (-_FAR_DISTANCE, _FAR_DISTANCE), (1, _FAR_DISTANCE)
    )
    canvas.draw_ground_rectangle(
        "sidewalk", style.ground, (-_SIDEWALK_EDGE, _SIDEWALK_EDGE), (1, _FAR_DISTANCE)
    )
    canvas.draw_ground_rectangle("road", asphalt, (-_ROAD_EDGE, _ROAD_EDGE), (1, _FAR_DISTANCE))
    for z in np.arange(rng.uniform(2, 6), 60, 5):
        canvas.draw_ground_rectangle("road", (230, 230, 225), (-0.08, 0.08), (z, z + 2))
    below_horizon = np.maximum(np.arange(len(canvas.label)) - canvas.vanishing_point[1], 1)
    canvas.distance[:] = (canvas.focal_length * _CAMERA_HEIGHT / below_horizon)[:, None]


def _draw_house(canvas: _Canvas, style: SceneStyle, position: _ScenePoint, rng: np.random.Generator) -> None:
    (x, near), height = position, rng.uniform(5, 13)
    colour, back = rng.uniform(130, 215, 3), float(np.sign(x)) * 12
    canvas.draw_billboard(
        "building", np.multiply(colour, 0.8), position, _make_rectangle((0, back), (0, height))
    )
    canvas.draw_wall(colour, x, (near, near + 9), (0, height))
    for y in np.arange(1.2, height - 1.8, 2.6):
        for offset in (1.0, 3.8, 6.6):
            canvas.draw_wall(style.windows, x, (near + offset, near + offset + 1.5), (y, y + 1.4))
            x_range = (back * offset / 9, back * (offset + 1.2) / 9)
            canvas.draw_billboard("building", style.windows, position, _make_rectangle(x_range, (y, y + 1.4)))


def _draw_tree(canvas: _Canvas, style: SceneStyle, position: _ScenePoint, rng: np.random.Generator) -> None:
    canvas.draw_billboard("vegetation", (85, 60, 40), position, _make_rectangle((-0.18, 0.18), (0, 3)))
    for _ in range(14):
        crown = _make_disc(rng.normal(0, 0.7), rng.normal(3.9, 0.6), rng.uniform(0.5, 1))
        canvas.draw_billboard("vegetation", np.multiply(style.leaves, rng.uniform(0.7, 1.2)), position, crown)


def _draw_car(canvas: _Canvas, style: SceneStyle, position: _ScenePoint, rng: np.random.Generator) -> None:
    body_colour = rng.uniform(30, 220, 3)
    for side in (-1, 1):
        canvas.draw_billboard(
            "vehicle", (25, 25, 25), position, _make_rectangle((side * 0.55, side * 0.88), (0, 0.4))
        )
    body = [(-0.95, 0.28), (0.95, 0.28), (0.95, 0.92), (0.68, 1.5), (-0.68, 1.5), (-0.95, 0.92)]
    canvas.draw_billboard("vehicle", body_colour, position, body)
    canvas.draw_billboard(
        "vehicle", (45, 60, 75), position, [(-0.76, 1), (0.76, 1), (0.58, 1.4), (-0.58, 1.4)]
    )
    canvas.draw_billboard("vehicle", (230, 230, 220), position, _make_rectangle((-0.25, 0.25), (0.42, 0.56)))
    for side in (-1, 1):
        canvas.draw_billboard(
            "vehicle", (230, 40, 30), position, _make_rectangle((side * 0.58, side * 0.9), (0.66, 0.84))
        )


def _draw_person(canvas: _Canvas, style: SceneStyle, position: _ScenePoint, rng: np.random.Generator) -> None:
    trousers, coat = rng.uniform(20, 100, 3), rng.uniform(30, 220, 3)
    for side in (-1, 1):
        leg = [(0, 0.95), (side * 0.22, 0.95), (side * 0.26, 0), (side * 0.08, 0)]
        canvas.draw_billboard("person", trousers, position, leg)
    canvas.draw_billboard(
        "person", coat, position, [(-0.34, 0.85), (0.34, 0.85), (0.26, 1.55), (-0.26, 1.55)]
    )
    canvas.draw_billboard(
        "person", np.multiply((225, 175, 140), rng.uniform(0.5, 1.1)), position, _make_disc(0, 1.7, 0.16)
    )


def _draw_sign(canvas: _Canvas, style: SceneStyle, position: _ScenePoint, rng: np.random.Generator) -> None:
    vertex_count = (3, 4, 16)[rng.integers(3)]
    canvas.draw_billboard("pole", (115, 120, 125), position, _make_rectangle((-0.09, 0.09), (0, 2.8)))
    canvas.draw_billboard(
        "sign",
        (210, 35, 35) if vertex_count != 4 else (240, 190, 20),
        position,
        _make_disc(0, 3, 0.6, vertex_count),
    )
    canvas.draw_billboard("sign", (240, 240, 240), position, _make_disc(0, 3, 0.36, vertex_count))


def _draw_objects(canvas: _Canvas, style: SceneStyle, rng: np.random.Generator) -> None:
    roadside: list[tuple[Callable[..., None], float, float]] = []
    for side in (-1, 1):
        for z in np.arange(rng.uniform(6, 12), 90, 10):
            draw = _draw_house if rng.random() < 0.65 else _draw_tree
            roadside.append((draw, side * (_SIDEWALK_EDGE + (0 if draw is _draw_house else 1.5)), z))
    street: list[tuple[Callable[..., None], float, float]] = [
        (_draw_car, float(rng.choice([-2.1, 2.1])), z)
        for z in rng.choice([6.0, 9.0, 14.0, 22.0], 3, replace=False)
    ]
    for draw, count, x_range in (
        (_draw_person, 3, (4.3, 5.5)),
        (_draw_sign, 2, (4.2, 4.4)),
        (_draw_tree, 1, (6, 6.5)),
    ):
        street += [
            (draw, rng.choice([-1, 1]) * rng.uniform(*x_range), rng.uniform(6, 18)) for _ in range(count)
        ]
    for layer in (roadside, street):
        for draw, x, z in sorted(layer, key=lambda item: -item[2]):
            draw(canvas, style, (x, z), rng)


def render_scene(style_name: str, seed: int, size: tuple[int, int] = (128, 256)) -> tuple[Pixels, Pixels]:
    """Return an H×W×3 image and its H×W indices into `SCENE_CLASS_NAMES`. `seed` fixes the layout."""
    style, rng = SCENE_STYLES[style_name], np.random.default_rng(seed)
    canvas = _Canvas(size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING, rng)
    _draw_ground(canvas, style, rng)
    _draw_objects(canvas, style, rng)

    height, width = canvas.label.shape
    texture = cv2.resize(rng.standard_normal((size[0] // 2, size[1] // 2), np.float32), (width, height))
    lit = canvas.image * np.array(style.light, np.float32) * (1 + style.texture * texture[..., None])
    zenith, horizon = np.array(style.zenith, np.float32), np.array(style.horizon, np.float32)
    hazy = horizon + (lit - horizon) * np.exp(-style.haze * canvas.distance)[..., None]
    altitude = np.clip(1 - np.arange(height, dtype=np.float32) / canvas.vanishing_point[1], 0, 1)
    is_sky = canvas.label[..., None] == SCENE_CLASS_NAMES.index("sky")
    image = np.where(is_sky, horizon + (zenith - horizon) * altitude[:, None, None], hazy)

    noise = rng.normal(0, style.noise, (*size, 3))
    image = cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA) + noise
    centre = slice(_SUPERSAMPLING // 2, None, _SUPERSAMPLING)
    return np.clip(image, 0, 255).astype(np.uint8), canvas.label[centre, centre].copy()
