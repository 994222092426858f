"""Segment an image, a video or a camera with an export, without PyTorch or dgseg.

dgseg export MODEL --output mask --out model.onnx
pip install onnxruntime pillow opencv-python-headless
python segment.py model.onnx photo.jpg mask.png
python segment.py model.onnx drive.mp4 overlay.mp4
python segment.py model.onnx 0 overlay.mp4

An output that ends in .mp4 selects video, for which a number is a camera; stop that with Ctrl-C. Only video
needs OpenCV. Each frame is segmented by itself, without dgseg's temporal smoothing.
"""

import json
import os
import sys
from contextlib import suppress

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model_file, source, output_file = sys.argv[1:]
session = onnxruntime.InferenceSession(model_file, providers=["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
colours = np.array(json.loads(metadata["colours"]), np.uint8)  # classes×3, RGB


def predict_mask(frame: np.ndarray) -> np.ndarray:
    """H×W×3 uint8 RGB to H×W class indices."""
    return session.run(["mask"], {"frames": frame[None]})[0][0]


def segment_image() -> None:
    mask = predict_mask(np.asarray(ImageOps.exif_transpose(Image.open(source)).convert("RGB")))
    coloured = Image.fromarray(mask)
    coloured.putpalette(colours.tobytes())
    coloured.save(output_file)
    for index, name in enumerate(json.loads(metadata["classes"])):
        print(f"{name}: {(mask == index).mean():.1%}")


def segment_video() -> None:
    import cv2

    capture = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    has_frame, bgr = capture.read()
    if not has_frame:
        sys.exit(f"Cannot read a frame from {source}.")
    frame_rate = max(capture.get(cv2.CAP_PROP_FPS), 0) or 25  # some cameras report none
    writer = cv2.VideoWriter(output_file, cv2.VideoWriter.fourcc(*"mp4v"), frame_rate, bgr.shape[1::-1])
    if not writer.isOpened():
        sys.exit(f"Cannot write {output_file}.")
    with suppress(KeyboardInterrupt):
        while has_frame:
            mask = predict_mask(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))
            writer.write(cv2.addWeighted(bgr, 0.5, colours[:, ::-1].take(mask, axis=0), 0.5, 0))
            has_frame, bgr = capture.read()
    writer.release()
    capture.release()


if os.path.realpath(source) == os.path.realpath(output_file):
    sys.exit(f"{output_file} is the input. Choose another output file.")
if output_file.lower().endswith(".mp4"):
    segment_video()
else:
    segment_image()
