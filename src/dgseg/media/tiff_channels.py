"""Grouping the TIFF directories (IFDs) that OME or ImageJ metadata declares as channels of one image."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

import tifffile


def group_channels(tiff: tifffile.TiffFile, ifd_indices: list[int]) -> list[tuple[int, ...]]:
    """For each Z and T position among `ifd_indices`, the IFD of each channel, in file order."""
    if tiff.is_ome:
        return _group_ome_channels(tiff.ome_metadata or "", ifd_indices)
    channel_count = (tiff.imagej_metadata or {}).get("channels", 1)
    if len(ifd_indices) == 1:  # one plane that kept the description of its hyperstack
        channel_count = 1
    if channel_count < 1 or len(ifd_indices) % channel_count:
        raise ValueError(f"it declares {channel_count} channels, but holds {len(ifd_indices)} planes")
    starts = range(0, len(ifd_indices), channel_count)
    return [tuple(ifd_indices[start : start + channel_count]) for start in starts]


def _group_ome_channels(xml: str, ifd_indices: list[int]) -> list[tuple[int, ...]]:
    """tifffile's `series` would open other files, and allocate a list of the declared plane count."""
    root, unassigned = ElementTree.fromstring(xml), set(ifd_indices)
    channels_by_position: defaultdict[tuple[int, int, int], dict[int, int]] = defaultdict(dict)
    for image_index, pixels in enumerate(root.iterfind("{*}Image/{*}Pixels")):
        for ifd_index, position in _iter_ome_planes(pixels, root.get("UUID"), ifd_indices[-1] + 1):
            channels = channels_by_position[image_index, position["Z"], position["T"]]
            if ifd_index not in unassigned or position["C"] in channels:
                raise ValueError(f"its OME metadata assigns IFD {ifd_index} inconsistently")
            unassigned.remove(ifd_index)
            channels[position["C"]] = ifd_index
    groups = [
        tuple(map(channels.__getitem__, sorted(channels))) for channels in channels_by_position.values()
    ]
    return sorted([*groups, *((ifd_index,) for ifd_index in unassigned)], key=min)


def _iter_ome_planes(
    pixels: ElementTree.Element, file_uuid: str | None, ifd_count: int
) -> Iterator[tuple[int, dict[str, int]]]:
    """The IFD and the Z, C and T of each plane of a `Pixels` element that this file holds."""
    axes = pixels.attrib["DimensionOrder"][2:]  # the first one varies fastest
    sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in "ZCT"}
    if (channel := pixels.find("{*}Channel")) is not None:  # an RGB plane counts as three channels
        sizes["C"] = max(1, sizes["C"] // int(channel.get("SamplesPerPixel", 1)))
    if sizes["C"] == 1:
        return
    strides, plane_count = {}, 1
    for axis in axes:
        strides[axis], plane_count = plane_count, plane_count * sizes[axis]
    for data in pixels.iterfind("{*}TiffData"):
        if file_uuid and data.findtext("{*}UUID", file_uuid).strip() != file_uuid:
            continue
        first_plane = sum(int(data.get(f"First{axis}", 0)) * strides[axis] for axis in axes)
        first_ifd = int(data.get("IFD", 0))
        default_count = 1 if "IFD" in data.attrib else min(ifd_count, plane_count - first_plane)
        count = int(data.get("PlaneCount", data.get("NumPlanes", 0))) or default_count
        if first_ifd + count > ifd_count:
            raise ValueError(
                f"its OME metadata declares {first_ifd + count} planes, but it holds {ifd_count}"
            )
        for offset in range(count):
            plane = first_plane + offset
            yield first_ifd + offset, {axis: plane // strides[axis] % sizes[axis] for axis in axes}
