"""Resolving the label values of palette and low-bit masks, and checking that a dataset's masks agree.

A palette usually only visualises the indices. But a PNG optimiser converts a grey mask into a palette of the
grey levels that occur, or into one bit if they are black and white. Those levels are then the label values.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from dgseg.data.label_map import LabelMap
from dgseg.errors import DgsegError
from dgseg.media.raster import Pixels, Raster

_GREY_PALETTE_HINT = (
    'Save the masks as 8-bit grey PNGs, or set channel = "red" in a dataset.toml to read their grey levels.'
)


class PaletteUsage(NamedTuple):
    """The properties of one mask's encoding that must be consistent across a dataset."""

    entries: Sequence[tuple[int, int, int]] = ()
    """For every used index: the index, its colour as 0xRRGGBB, and the first index with that colour."""
    grey_mode: Literal["", "indices", "levels"] = ""
    """Whether the label values of a grey mask are its indices or its grey levels."""


def resolve_palette_values(
    raster: Raster, used_values: list[int], label_map: LabelMap, origin: object
) -> tuple[list[int], PaletteUsage]:
    """Return the label value for every stored value in `used_values`, which is sorted."""
    palette, is_grey = raster.palette, raster.samples.ndim == 2
    if palette is None and is_grey and raster.white_is_zero and 0 < raster.max_value < 256:
        palette = np.linspace([255] * 3, [0] * 3, raster.max_value + 1).round().astype(np.uint8)
    if palette is None:
        if is_grey and raster.max_value in (1, 3, 15):
            return _resolve_low_bit_values(used_values, raster.max_value, label_map)
        return used_values, PaletteUsage(grey_mode="levels" if 255 in used_values else "")
    if not palette.any():  # Pillow saves this if a palette image has no palette
        return used_values, PaletteUsage()
    entries = _list_palette_entries(palette, used_values)
    if (palette != palette[:, :1]).any() or used_values[-1] >= len(palette):
        return used_values, PaletteUsage(entries)
    levels = palette[used_values, 0].tolist()
    if levels == used_values or _are_greys_label_values(
        palette[:, 0].tolist(), used_values, label_map, origin
    ):
        return levels, PaletteUsage(grey_mode="levels" if any(levels) else "")
    return used_values, PaletteUsage(entries, "indices")


def _resolve_low_bit_values(
    used_values: list[int], max_value: int, label_map: LabelMap
) -> tuple[list[int], PaletteUsage]:
    levels = [value * 255 // max_value for value in used_values]
    if not (any(used_values) and _are_all_listed(levels, label_map)):
        return used_values, PaletteUsage()
    # An optimiser also saves the grey levels 0, 17 and 255 as 0, 1 and 15.
    if _are_all_listed(used_values, label_map):
        return used_values, PaletteUsage(grey_mode="indices")
    return levels, PaletteUsage(grey_mode="levels")


def _are_greys_label_values(
    levels: list[int], used_values: list[int], label_map: LabelMap, origin: object
) -> bool:
    """Decide whether the grey `levels` of a palette, rather than its indices, are the label values."""
    used_levels, palette_levels = {levels[index] for index in used_values}, sorted(set(levels))
    if len(used_levels) < len(used_values):  # an optimiser never keeps duplicate entries
        return False
    if not _are_all_listed(palette_levels, label_map):
        if not label_map.ignore_unlisted:
            return _are_all_listed(used_levels, label_map) and not _are_all_listed(used_values, label_map)
    elif not _are_all_listed(used_values, label_map):
        return True
    elif levels[:2] == palette_levels == [0, 255] and len(label_map.classes) == 2:
        return False  # as levels, the dataset would have one class; `PaletteValidator` rejects mixed modes
    else:
        is_ramp = len(palette_levels) > 1 and np.allclose(
            palette_levels, np.linspace(0, 255, len(palette_levels)), atol=1
        )
        if not is_ramp and used_levels >= set(palette_levels) - {0}:  # black may be padding
            return True
    raise DgsegError(
        f"{origin} has a grey palette, and its label values may be either the indices {used_values[:8]} or "
        f"their grey levels {[levels[index] for index in used_values[:8]]}. {_GREY_PALETTE_HINT}"
    )


def _are_all_listed(values: Iterable[int], label_map: LabelMap) -> bool:
    return all(value in label_map.indices for value in values)


def _list_palette_entries(palette: Pixels, used_values: list[int]) -> list[tuple[int, int, int]]:
    colours = (palette @ np.array([1 << 16, 1 << 8, 1])).tolist()
    if colours[-2:] == [0, 0]:  # a short palette that was padded
        colours = np.trim_zeros(colours, "b")
    return [
        (index, colours[index], colours.index(colours[index]))
        for index in used_values
        if index < len(colours)
    ]


class PaletteValidator:
    """Checks that all masks assign the same colour to an index. Unused palette entries are not compared."""

    def __init__(self) -> None:
        self._colours: dict[int, tuple[int, object]] = {}
        self._indices: dict[int, tuple[int, int, object]] = {}
        self._grey_mode: tuple[str, object] | None = None

    def add(self, mask: object, usage: PaletteUsage) -> None:
        """Record the `usage` of the file `mask`, or raise without recording if an earlier mask conflicts."""
        for index, colour, first_index in usage.entries:
            other_colour, other_mask = self._colours.get(index, (colour, None))
            if other_colour != colour:
                conflict = f"index {index} is #{other_colour:06x} and #{colour:06x}"
                raise _build_mismatch_error(other_mask, mask, conflict)
            other_index, other_first_index, other_mask = self._indices.get(colour, (index, first_index, None))
            if other_index != index and other_first_index != first_index:  # a palette may repeat a colour
                conflict = f"#{colour:06x} is index {other_index} and {index}"
                raise _build_mismatch_error(other_mask, mask, conflict)
        if usage.grey_mode:
            self._grey_mode = self._grey_mode or (usage.grey_mode, mask)
            grey_mode, other_mask = self._grey_mode
            if grey_mode != usage.grey_mode:
                index_mask, level_mask = (other_mask, mask) if grey_mode == "indices" else (mask, other_mask)
                raise DgsegError(
                    f"{index_mask} has a low bit depth or a grey palette and would be read by index, but the "
                    f"label values of {level_mask} are grey levels. A PNG optimiser may have converted the "
                    f"former. {_GREY_PALETTE_HINT}"
                )
        for index, colour, first_index in usage.entries:
            self._colours.setdefault(index, (colour, mask))
            self._indices.setdefault(colour, (index, first_index, mask))


def _build_mismatch_error(first_mask: object, second_mask: object, conflict: str) -> DgsegError:
    return DgsegError(
        f"The palettes of {first_mask} and {second_mask} disagree ({conflict}), so their indices may not be "
        'classes. Save all masks with one palette, or set format = "colours" in a dataset.toml and list '
        "the class colours."
    )
