"""FSDR, and the reference images that it uses."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import fft
from support import train_tiny, write_file

from dgseg import DgsegError
from dgseg.methods.comparators import fsdr
from dgseg.methods.comparators.settings import FsdrSettings


def test_randomise_spectrum_matches_scipy_dct():
    images, references = 0.5 + 0.03 * torch.randn(2, 1, 3, 24, 16)
    result = FsdrSettings().attach(None, 1).randomise_spectrum(images, references - 0.2)
    original, reference, new = (
        fft.dctn(tensor.numpy().reshape(3, 3, 8, 2, 8), axes=(2, 4), norm="ortho")
        .transpose(2, 4, 0, 1, 3)
        .reshape(8, 8, 3, 6)
        for tensor in (images, references - 0.2, result)
    )
    # In JPEG's order, (0, 1) is second, (1, 0) third, (3, 4) the 32nd and (4, 3) the 33rd.
    for index in ((1, 0), (2, 2), (3, 4)):
        np.testing.assert_allclose(new[index], original[index], atol=1e-5)
    for index in ((0, 0), (0, 1), (4, 3), (7, 7)):
        expected = np.take_along_axis(np.sort(reference[index]), original[index].argsort().argsort(), 1)
        np.testing.assert_allclose(new[index], expected, atol=1e-5)
    odd_sized = FsdrSettings().attach(None, 1).randomise_spectrum(*torch.rand(2, 1, 3, 21, 9))
    assert odd_sized.shape == (1, 3, 21, 9)


@pytest.mark.slow
def test_reference_images_are_used_recorded_and_checked_for_leakage(tmp_path, source, target, monkeypatch):
    write_file(tmp_path / "wild/sub/green.PNG", np.full((30, 50, 3), (0, 200, 0), np.uint8))
    overrides = {
        "methods.fsdr": True,
        "augment.references": str(tmp_path / "wild"),
        "members.presets": [2, 3],
    }
    references, randomise = [], fsdr.Fsdr.randomise_spectrum
    monkeypatch.setattr(
        fsdr.Fsdr, "randomise_spectrum", lambda *args: references.append(args[2]) or randomise(*args)
    )
    report = train_tiny(source, tmp_path / "run", overrides, eval=target, steps=1)
    assert (torch.cat(references).mean((0, 2, 3)) * 255).round().tolist() == [0, 200, 0]
    assert [result["reference_pictures"] for result in report["results"]] == ["1 from wild"] * 3
    assert str(tmp_path).encode() not in (tmp_path / "run/model.safetensors").read_bytes()

    write_file(tmp_path / "wild/renamed.bmp", Image.open(target / "images/1.png"))
    with pytest.raises(DgsegError, match=r"shares 1 image.*augment\.references"):
        train_tiny(source, tmp_path / "other", overrides, eval=target)
    with pytest.raises(DgsegError, match=r"augment\.references'.* differ"):
        train_tiny(source, tmp_path / "run", overrides, steps=1)
