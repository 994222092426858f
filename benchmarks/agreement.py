"""Pixel agreement of each optimised inference path with the unfolded fp32 network, and its mIoU.

    python benchmarks/agreement.py DATA CALIBRATION_IMAGES MODEL...

The unfolded network's full-size logits are upsampled by PyTorch itself, with no folding and no strips.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from torch.nn import functional as F

import dgseg
from dgseg.data.classes import build_class_lut
from dgseg.data.discovery.loading import open_dataset
from dgseg.evaluation.confusion import ConfusionMatrix
from dgseg.hardware import supports_bf16


@torch.no_grad()
def compare_runtimes(model: str, data: str, calibration: str, temporary_directory: Path) -> None:
    fp32_path, int8_path = temporary_directory / "fp32.onnx", temporary_directory / "int8.onnx"
    for file, int8 in ((fp32_path, None), (int8_path, calibration)):
        dgseg.export(model, file, int8=int8)
    precisions = ["fp32", "bf16"] if supports_bf16(torch.device("cpu")) else ["fp32"]
    paths = {
        f"PyTorch, {precision}": dgseg.load(model, "cpu", precision=precision) for precision in precisions
    }
    paths["ONNX Runtime, fp32"] = dgseg.load(fp32_path, "cpu", runtime="onnxruntime")
    paths |= {
        f"OpenVINO, {precision}": dgseg.load(fp32_path, "cpu", precision=precision, runtime="openvino")
        for precision in precisions
    }
    paths["ONNX Runtime, INT8"] = dgseg.load(int8_path, "cpu", runtime="onnxruntime")
    paths["OpenVINO, INT8"] = dgseg.load(int8_path, "cpu", precision=precisions[-1], runtime="openvino")
    reference, dataset = dgseg.load(model, "cpu"), open_dataset(data)
    to_dataset = build_class_lut(reference.classes, dataset.classes)
    confusions = {name: ConfusionMatrix(len(dataset.classes)) for name in ("unfolded", *paths)}
    fractions: dict[str, list[float]] = {name: [] for name in confusions}
    for image, label in map(dataset.read, dataset.pairs):
        logits = F.interpolate(
            reference.network(reference.preprocess(image)[0]), label.shape, mode="bilinear"
        )
        masks = {"unfolded": logits[0].argmax(0).numpy()} | {
            name: predictor.predict(image) for name, predictor in paths.items()
        }
        for name, mask in masks.items():
            confusions[name].add(label, to_dataset[mask])
            fractions[name].append((mask == masks["unfolded"]).mean())
    for name, confusion in confusions.items():
        miou = fmean(iou for iou in confusion.compute_iou() if iou is not None)
        print(
            f"| {Path(model).name} | {name} | {100 * fmean(fractions[name]):.3f} | {miou:.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("calibration")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    print("| model | path | pixel agreement, % | mIoU |\n|---|---|---|---|")
    for model in options.models:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_runtimes(model, options.data, options.calibration, Path(temporary_directory))


if __name__ == "__main__":
    main()
