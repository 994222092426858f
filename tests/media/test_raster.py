"""Converting samples to 8-bit RGB."""

import cv2
import numpy as np
import pytest
from PIL import Image
from sample_images import ALPHA, GREY, RGB, broadcast_to_rgb, build_range, resolve_bit_depth, widen_samples

from dgseg import DgsegError
from dgseg.media.images import (
    convert_to_raster,
    read_image,
)


def convert_to_rgb(image, bit_depth=None):
    return convert_to_raster(image).to_rgb(build_range(bit_depth), "The image")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["grey.png", "rgb.png", "grey.tif", "rgb.tif", "grey.pgm", "rgb.ppm"])
def test_read_image_scales_high_bit_depths_to_8_bits(tmp_path, name, bits):
    image, path = GREY if "grey" in name else RGB, tmp_path / name
    cv2.imwrite(path, np.atleast_3d(widen_samples(image, bits))[..., ::-1])
    assert resolve_bit_depth([path]) == bits
    assert np.array_equal(read_image(path, build_range(bits)), broadcast_to_rgb(image))
    assert np.array_equal(read_image(path), broadcast_to_rgb(image) >> 16 - bits)


def test_convert_to_raster_accepts_grey_rgb_and_alpha_arrays():
    for image in (GREY, GREY[..., None], RGB):
        for array in (image, np.dstack([image, ALPHA])):
            assert np.array_equal(convert_to_rgb(array, 12), broadcast_to_rgb(image))
            assert np.array_equal(
                convert_to_rgb(widen_samples(array, 16).astype(">u2")), broadcast_to_rgb(image)
            )
            assert np.array_equal(convert_to_rgb(widen_samples(array, 12), 12), broadcast_to_rgb(image))
    assert np.array_equal(
        convert_to_rgb(Image.fromarray(widen_samples(GREY, 10)), 10), broadcast_to_rgb(GREY)
    )
    assert convert_to_rgb(RGB[::-1, :, ::-1]).flags.c_contiguous
    for invalid_array in (RGB / 255, RGB.transpose(2, 0, 1), RGB[None], RGB[:0], GREY[0], GREY > 0):
        with pytest.raises(DgsegError, match="H×W×3"):
            convert_to_rgb(invalid_array)
