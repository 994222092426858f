"""Render the docs' grid of augmentation effects: python benchmarks/effects_sheet.py OUT.jpg"""

import sys

import numpy as np
from PIL import Image, ImageDraw

from dgseg.augment.effects import EFFECT_FUNCTIONS
from dgseg.augment.photometric import apply_colour_jitter
from dgseg.data.synthetic_scenes import render_scene

SIDE, COLUMNS = 256, 4


def main(out: str) -> None:
    scene, _ = render_scene("day", seed=1, size=(SIDE, SIDE))
    tiles = {"none": scene, "colour jitter": apply_colour_jitter(scene, np.random.default_rng(4))}
    tiles |= {name: effect(scene, np.random.default_rng(2)) for name, effect in EFFECT_FUNCTIONS.items()}
    sheet = Image.new("RGB", (COLUMNS * SIDE, len(tiles) // COLUMNS * SIDE))
    for index, (name, tile) in enumerate(tiles.items()):
        left, top = index % COLUMNS * SIDE, index // COLUMNS * SIDE
        sheet.paste(Image.fromarray(tile), (left, top))
        ImageDraw.Draw(sheet).text(
            (left + 6, top + 4), name, font_size=16, stroke_width=2, stroke_fill="black"
        )
    sheet.save(out, quality=88)


if __name__ == "__main__":
    main(sys.argv[1])
