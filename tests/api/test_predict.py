"""`dgseg.predict` and `Predictor.predict` on images."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import CLASSES, make_synthetic_pair, snapshot_files, write_file

import dgseg
from dgseg import DgsegError
from dgseg.augment.settings import AugmentSettings
from dgseg.inference.arrays import compute_argmax
from dgseg.inference.settings import InferenceSettings

IMAGE, LABEL = make_synthetic_pair(np.random.default_rng(7))


def write_image(path, image=IMAGE):
    return write_file(path, image)


def list_masks(out):
    return sorted(path.relative_to(out / "masks").as_posix() for path in (out / "masks").rglob("*.png"))


def test_predictor_gives_same_mask_for_array_path_and_pillow_image(revt_run, tmp_path):
    model = dgseg.load(revt_run)
    mask = model.predict(IMAGE)
    assert (mask.dtype, mask.shape, model.classes) == (np.uint8, (48, 64), CLASSES)
    mirrored_twice = np.ascontiguousarray(IMAGE[..., ::-1])[..., ::-1]
    for image in (write_image(tmp_path / "a.png"), Image.fromarray(IMAGE).convert("RGBA"), mirrored_twice):
        assert np.array_equal(model.predict(image), mask)
    assert model.predict(IMAGE[:1, :2]).shape == (1, 2)
    with pytest.raises(DgsegError, match="uint8"):
        model.predict(IMAGE / 255)


def test_predictor_resizes_large_image_to_training_scale(revt_run):
    model = dgseg.load(revt_run)
    large = model.predict(IMAGE.repeat(21, 0).repeat(21, 1))
    assert (large[10::21, 10::21] == model.predict(IMAGE)).mean() > 0.999


def test_resolve_rule_uses_area_of_typical_training_image():
    sizes = [(100, 200), (100, 200), (3000, 4000)]
    assert InferenceSettings().resolve_rule(AugmentSettings(scale=(0.5, 3)), sizes).size == "0.02MP"
    assert InferenceSettings().resolve_rule(AugmentSettings(scale=(2, 3)), sizes).size == "0.08MP"
    assert InferenceSettings(size="1024x512").resolve_rule(AugmentSettings(), sizes).size == "1024x512"


def test_predict_breaks_ties_by_index_and_rejects_nan_logits(revt_run, tmp_path):
    assert compute_argmax(torch.zeros(3, 1, 1)).tolist() == [[0]]
    model = dgseg.load(revt_run)
    next(model.network.parameters()).detach().fill_(torch.nan)
    with pytest.raises(DgsegError, match="not finite"):
        dgseg.predict(model, write_image(tmp_path / "a.png"), tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def build_rotated_image(orientation):
    """Return `IMAGE` as a camera stores it under this EXIF `orientation`, and the options to save it."""
    exif, stored = (
        Image.Exif(),
        {3: IMAGE[::-1, ::-1], 5: IMAGE.swapaxes(0, 1), 6: np.rot90(IMAGE)}[orientation],
    )
    exif[0x0112] = orientation
    return Image.fromarray(np.ascontiguousarray(stored)), {"exif": exif, "quality": 98}


GREY = np.asarray(Image.fromarray(IMAGE).convert("L"))


@pytest.mark.parametrize(
    ("name", "image", "options", "displayed"),
    [
        ("grey.png", Image.fromarray(GREY), {}, np.dstack([GREY] * 3)),
        ("16-bit.png", Image.fromarray(GREY * np.uint16(257)), {}, np.dstack([GREY] * 3)),
        ("16-bit.tif", Image.fromarray(GREY * np.uint16(257)), {}, np.dstack([GREY] * 3)),
        ("16-bit colour.png", IMAGE * np.uint16(257), {}, IMAGE),
        ("alpha.PNG", Image.fromarray(IMAGE).convert("RGBA"), {}, IMAGE),
        ("palette.png", Image.fromarray(IMAGE).quantize(), {}, IMAGE),
        ("cmyk.JPG", Image.fromarray(IMAGE).convert("CMYK"), {"quality": 98}, IMAGE),
        ("a/b/rotated.jpeg", *build_rotated_image(6), IMAGE),
        ("upside down.webp", *build_rotated_image(3), IMAGE),
        ("mirrored.png", *build_rotated_image(5), IMAGE),
        ("rotated.tiff", build_rotated_image(6)[0], {"exif": build_rotated_image(6)[1]["exif"]}, IMAGE),
        ("tiny.bmp", Image.fromarray(IMAGE[:1, :1]), {}, IMAGE[:1, :1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_predict_gives_mask_of_displayed_image_for_every_format(
    revt_run, tmp_path, name, image, options, displayed
):
    file = tmp_path / "in" / name
    file.parent.mkdir(parents=True)
    if isinstance(image, Image.Image):
        image.save(file, **options)
    else:
        cv2.imwrite(file, image[..., ::-1])
    (mask,) = dgseg.predict(revt_run, tmp_path / "in", tmp_path / "out", precision="fp32")
    assert mask == (tmp_path / "out/masks" / name).with_suffix(".png")
    assert (np.asarray(Image.open(mask)) == dgseg.load(revt_run).predict(displayed)).mean() > 0.97


def test_predict_aligns_mask_with_24_megapixel_image(revt_run, tmp_path):
    Image.fromarray(IMAGE[:40, :60]).resize((6000, 4000), Image.Resampling.NEAREST).save(tmp_path / "a.jpg")
    mask = np.asarray(Image.open(dgseg.predict(revt_run, tmp_path / "a.jpg", tmp_path / "out")[0]))
    assert mask.shape == (4000, 6000)
    assert (mask[50::100, 50::100] == dgseg.load(revt_run).predict(IMAGE[:40, :60])).mean() > 0.97


def test_predict_keeps_relative_paths_and_renames_only_collisions(revt_run, tmp_path):
    for name in (
        "in/sub/a.JPG",
        "in/b.png",
        "in/b.bmp",
        "in/b_png.png",
        "in/v1.2.webp",
        "more/c.png",
        "in/c.png",
    ):
        write_image(tmp_path / name)
    out = tmp_path / "out"
    dgseg.predict(revt_run, [tmp_path / "in", tmp_path / "more" / "c.png"], out, precision="fp32")
    expected = ["b_bmp", "b_png", "b_png_2", "c_png", "c_png_2", "sub/a", "v1.2"]
    assert list_masks(out) == [f"{name}.png" for name in expected]
    with (
        Image.open(out / "masks" / "b_png.png") as mask,
        Image.open(out / "overlays" / "sub" / "a.jpg") as overlay,
    ):
        assert (mask.mode, overlay.size) == ("P", (64, 48))
        assert np.array_equal(mask, dgseg.load(revt_run).predict(IMAGE))


def test_predict_replaces_only_signed_files_and_skips_them_as_inputs(revt_run, tmp_path):
    write_image(tmp_path / "a.png")
    for _ in range(2):
        dgseg.predict(revt_run, tmp_path, tmp_path)
    assert list_masks(tmp_path) == ["a.png"]
    assert len(dgseg.predict(revt_run, tmp_path, tmp_path / "second")) == 1
    write_image(tmp_path / "masks" / "a.png", LABEL)
    before = snapshot_files(tmp_path)
    with pytest.raises(DgsegError, match="overwrite=True"):
        dgseg.predict(revt_run, tmp_path / "a.png", tmp_path)
    with pytest.raises(DgsegError, match="replace the input"):
        dgseg.predict(revt_run, tmp_path / "masks" / "a.png", tmp_path, overwrite=True)
    assert snapshot_files(tmp_path) == before
    dgseg.predict(revt_run, tmp_path / "a.png", tmp_path, overwrite=True)
    assert snapshot_files(tmp_path) != before


def test_predict_reports_corrupt_image_and_continues(revt_run, tmp_path):
    write_image(tmp_path / "in" / "b.png")
    (tmp_path / "in" / "a.jpg").write_bytes(b"")
    (tmp_path / "in" / "loop.png").symlink_to("loop.png")
    with pytest.raises(DgsegError, match=r"(?s)a\.jpg.*loop\.png"):
        dgseg.predict(revt_run, tmp_path / "in", tmp_path / "out")
    assert list_masks(tmp_path / "out") == ["b.png"]


def test_load_rejects_truncated_foreign_and_newer_model_files(revt_run, tmp_path):
    file = shutil.copy(revt_run / "model.safetensors", tmp_path / "model.safetensors")
    with safe_open(file, "pt") as opened:
        config = json.loads(opened.metadata()["dgseg"])
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for content, metadata, message in [
        (tensors, None, "not a dgseg model"),
        (tensors, {"dgseg": json.dumps(config | {"format_version": 99})}, "Upgrade dgseg"),
        ({"x": torch.zeros(1)}, {"dgseg": json.dumps(config)}, "do not fit"),
    ]:
        save_file(content, file, metadata)
        with pytest.raises(DgsegError, match=message):
            dgseg.load(file)
    file.write_bytes((revt_run / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(DgsegError, match="is truncated"):
        dgseg.load(file)
