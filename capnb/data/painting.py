"""Painting a scene. Positions run from 0 to 1, from the top left."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
Point = tuple[float, float]

COLOURS: dict[str, Colour] = {
    "red": (222, 52, 48), "blue": (36, 88, 214), "yellow": (252, 214, 40),
    "green": (22, 142, 72), "purple": (140, 66, 186), "pink": (250, 150, 196),
}  # fmt: skip
SHAPES = {
    "star": "stars", "heart": "hearts", "box": "boxes",
    "ball": "balls", "cone": "cones", "diamond": "diamonds",
}  # fmt: skip
GROUNDS: dict[str, Colour] = {
    "grass": (156, 204, 112),
    "sand": (234, 204, 152),
    "snow": (242, 246, 252),
}
SIDE, _CANVAS = 224, 448  # drawn large and then shrunk, for smooth edges


@dataclass(frozen=True)
class Group:
    """One to three objects that look alike."""

    colour: str
    shape: str
    large: bool
    flying: bool
    radius: float
    centres: tuple[Point, ...]

    def regions(self, side: int) -> list[int]:
        """The cells of a side × side grid, numbered row by row, that these objects touch."""
        reach, middles = self.radius + 0.5 / side, [(i + 0.5) / side for i in range(side)]
        return [
            row * side + column
            for row, y in enumerate(middles)
            for column, x in enumerate(middles)
            if any(max(abs(x - a), abs(y - b)) <= reach for a, b in self.centres)
        ]


def paint(
    groups: Sequence[Group], ground: str, night: bool, generator: random.Random
) -> Image.Image:
    sky = ((18, 24, 62), (84, 92, 148)) if night else ((132, 192, 240), (238, 246, 252))
    column = np.linspace(*sky, _CANVAS).astype(np.uint8)[:, None]
    image = Image.fromarray(column).resize((_CANVAS, _CANVAS), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(image, "RGBA")
    for _ in range(30 if night else 3):  # specks of starlight, or clouds
        x, y = generator.random(), generator.uniform(0.02, 0.45)
        for dx, r in [(0.0, 0.003)] if night else [(-0.06, 0.03), (0.0, 0.05), (0.06, 0.035)]:
            _ellipse(draw, (x + dx, y - r / 2), 1.4 * r, r, (255, 255, 255, 200 if night else 130))
    for level, shade in ((0.6, 0.86), (0.68, 1.0)):  # far hills, then the ground
        phase = generator.uniform(0, math.tau)
        ridge = [(i / 40, level + 0.025 * math.sin(i / 6 + phase)) for i in range(41)]
        colour = _shaded(GROUNDS[ground], shade * (0.7 if night else 1))
        draw.polygon(_pixels([*ridge, (1, 1), (0, 1)]), colour)
    for group in groups:
        for centre in group.centres[:2] if not group.flying else ():
            r = group.radius
            _ellipse(draw, (centre[0], centre[1] + 0.92 * r), r, 0.2 * r, (0, 0, 0, 55))
        for centre in group.centres:
            _object(draw, group, centre)
    return image.reduce(_CANVAS // SIDE)


def _object(draw: ImageDraw.ImageDraw, group: Group, centre: Point) -> None:
    (x, y), r, colour = centre, group.radius, COLOURS[group.colour]
    for step in range(8):  # ever smaller and brighter copies, towards a light at the upper left
        scale, shift = (1.0, 0.0) if step == 0 else (1.03 - 0.1 * step, 0.025 * (step - 1))
        points = [
            (x + r * (scale * u - shift), y + r * (scale * v - shift))
            for u, v in _outline(group.shape)
        ]
        draw.polygon(_pixels(points), _shaded(colour, 0.62 if step == 0 else 0.9 + 0.035 * step))


def _outline(shape: str) -> list[Point]:
    turn = [i * math.tau / 40 for i in range(40)]
    sin, cos = math.sin, math.cos
    if shape == "star":
        spokes = zip([1.08, 0.48] * 5, turn[::4], strict=True)
        return [(r * sin(t), 0.08 - r * cos(t)) for r, t in spokes]
    if shape == "heart":
        return [
            (sin(t) ** 3, -(13 * cos(t) - 5 * cos(2 * t) - 2 * cos(3 * t) - cos(4 * t) + 2) / 15)
            for t in turn
        ]
    if shape == "cone":
        return [(0, -1), *((0.85 * cos(t), 0.75 + 0.22 * sin(t)) for t in turn[:21])]
    if shape == "box":
        return [(-0.88, -0.85), (0.88, -0.85), (0.88, 0.92), (-0.88, 0.92)]
    if shape == "diamond":
        return [(0, -1.05), (0.75, 0), (0, 1.05), (-0.75, 0)]
    return [(0.95 * cos(t), 0.95 * sin(t)) for t in turn]


def _ellipse(
    draw: ImageDraw.ImageDraw, centre: Point, across: float, down: float, fill: tuple[int, ...]
) -> None:
    x, y = centre
    draw.ellipse(_pixels([(x - across, y - down), (x + across, y + down)]), fill)


def _pixels(points: Sequence[Point]) -> list[Point]:
    return [(x * _CANVAS, y * _CANVAS) for x, y in points]


def _shaded(colour: Colour, light: float) -> tuple[int, ...]:
    return tuple(min(255, round(channel * light)) for channel in colour)
