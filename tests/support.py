"""Synthetic datasets, small networks and a way to call the command line."""

import json
import re
import subprocess
import sys
import tomllib
from fractions import Fraction
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import dgseg
from dgseg.cli import main
from dgseg.data.classes import assign_class_colours
from dgseg.data.discovery.loading import open_dataset
from dgseg.modelfile.build import ConfiguredModel, build_network
from dgseg.modelfile.config import ModelConfig
from dgseg.training.step import NetworkTrainer

CLASSES = ("ground", "box", "bar")
COLOURS = np.array([(40, 40, 40), (220, 60, 60), (90, 220, 240)])

TINY_OVERRIDES = {
    "encoder.name": "test_mit",
    "encoder.weights": "random",
    "encoder.output_stride": 32,
    "head.width": 16,
    "batch_size": 2,
    "augment.crop": 48,
    "augment.resize.size": "native",
    "augment.pixmix.arithmetic": "intended",
    "inference.size": "auto",
    "optimizer.lr": 3e-4,
    "optimizer.head_lr": 2e-2,
}
SMALLEST_OVERRIDES = TINY_OVERRIDES | {
    "encoder.name": "shufflenet_v2_x1_0",
    "encoder.drop_path": 0,
    "augment.crop": 32,
}
"""For tests that save many checkpoints."""
TINY_CNN_OVERRIDES = TINY_OVERRIDES | {
    "encoder": {"name": "test_resnet", "blocks": 0, "shrink": 1},
    "head": {"kind": "segformer", "width": 8},
    "tuning": {"adapter": "none", "frozen": 0},
    "batch_size": 4,
}
"""Turns `realtime` into a network that learns in seconds."""
SPCNET_OVERRIDES = {"methods.style_projection": True, "methods.semantic_clustering.width": 8}
TINY_OPTIONS = [part for key, value in TINY_OVERRIDES.items() for part in ("--set", f"{key}={value}")]


def make_synthetic_pair(rng, size=(48, 64)):
    """A box and a bar on dark ground, so that colour alone tells the class."""
    label = np.zeros(size, np.uint8)
    top, left, bar = rng.integers(0, 14), rng.integers(0, 30), rng.integers(0, size[1] - 16)
    label[top : top + 28, left : left + 28] = 1
    label[:, bar : bar + 14] = 2
    return (COLOURS[label] + rng.integers(-12, 12, (*size, 3))).astype(np.uint8), label


def make_dataset(root, count=2, seed=0, classes=CLASSES):
    """A dataset directory. `classes` may reorder CLASSES or omit some, whose pixels are then ignored."""
    rng = np.random.default_rng(seed)
    lut = np.array([classes.index(name) if name in classes else 255 for name in CLASSES], np.uint8)
    for part in ("images", "labels"):
        (root / part).mkdir(parents=True)
    for index in range(count):
        image, label = make_synthetic_pair(rng)
        Image.fromarray(image).save(root / "images" / f"{index}.png")
        Image.fromarray(lut[label]).save(root / "labels" / f"{index}.png")
    (root / "classes.txt").write_text("\n".join(classes) + "\n")
    return root


def write_file(path, content):
    """Write an array as an image, a dict as JSON, or a text. Three 16-bit channels are given as RGB."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | dict):
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    elif isinstance(content, Image.Image):
        content.save(path)
    elif content.ndim == 3 and content.dtype == np.uint16:
        cv2.imwrite(str(path), content[..., ::-1])
    else:
        Image.fromarray(content).save(path)
    return path


def make_black_image(mask):
    """A black image of a mask's size."""
    return np.zeros((*np.shape(mask)[:2], 3), np.uint8)


def read_labels(data, default="val"):
    """Each sample's label as a list of rows."""
    dataset = open_dataset(data, default)
    return {pair.name: dataset.read(pair)[1].tolist() for pair in dataset.pairs}


def make_model(encoder="test_mit", head=None, classes=CLASSES, start="same", **architecture):
    """An untrained model. `encoder` is a name or a table."""
    architecture["encoder"] = {"name": encoder} if isinstance(encoder, str) else encoder
    architecture["head"] = head or {"width": 16}
    classes = [f"class {index}" for index in range(classes)] if isinstance(classes, int) else classes
    config = ModelConfig(
        architecture=architecture,
        classes=classes,
        colours=assign_class_colours(classes),
        provenance={"made_by": "train", "start": start},
    )
    return ConfiguredModel(build_network(config), config)


def perturb_weights(module):
    """Zero biases, unit gains and fresh statistics would hide tensors that are swapped or left out."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        for name, buffer in module.named_buffers():
            if name.endswith(("running_mean", "running_var", "live")):
                buffer.copy_(
                    torch.ones_like(buffer) if name.endswith("live") else buffer + torch.rand_like(buffer)
                )
    return module


def train_tiny(source, out, changes=None, **options):
    options = {"steps": 3, "precision": "fp32", "device": "cpu"} | options
    return dgseg.train("baseline-b2", source, out, set=TINY_OVERRIDES | (changes or {}), **options)


def run_before_step(monkeypatch, call, action):
    """Run `action` before step number `call`, counted from 0 over all members. Returns the steps so far."""
    train_step, recorded_steps = NetworkTrainer.train_step, []

    def intercept_step(self, step, batch):
        if len(recorded_steps) == call:
            action()
        recorded_steps.append(step)
        return train_step(self, step, batch)

    monkeypatch.setattr(NetworkTrainer, "train_step", intercept_step)
    return recorded_steps


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def have_same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def snapshot_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and ".lock" not in path.name
    }


def to_set_options(changes):
    return [part for key, value in changes.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def run_cli(*arguments):
    """The exit status: 0, or the error message."""
    with mock.patch.object(sys, "argv", ["dgseg", *map(str, arguments)]):
        try:
            main()
        except SystemExit as stop:
            return stop.code
    raise AssertionError("the command line always exits")


def run_torchrun(directory, count, commands):
    """Each process's exit status and output for each command."""
    plan = write_file(
        directory / "plan.json", {name: list(map(str, arguments)) for name, arguments in commands.items()}
    )
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        f"--nproc-per-node={count}",
    ]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("on_each_process.py")
    result = subprocess.run([*launcher, script, plan], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    outcomes = [json.loads((directory / f"{rank}.json").read_text()) for rank in range(count)]
    return {name: [outcome[name] for outcome in outcomes] for name in commands}


TIME_BASE = Fraction(1, 1000)


def make_video(path, times, size=(49, 65), rotation=0, codec="libx264", options=None):
    """Frames at the given milliseconds, stored so that `rotation` shows them upright."""
    import av  # the GPU tests run without it

    rng = np.random.default_rng(0)
    images = [make_synthetic_pair(rng, size)[0] for _ in times]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "4"})
        context = stream.codec_context
        context.height, context.width = np.rot90(images[0], -rotation // 90).shape[:2]
        context.pix_fmt = "yuv444p" if codec == "libx264" else "yuv420p"
        context.time_base = stream.time_base = TIME_BASE
        if rotation:
            stream.set_display_rotation(rotation)
        for time, image in zip(times, images, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(image, -rotation // 90)))
            frame.pts, frame.time_base = time, TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return images


def install_example_method(tmp_path, monkeypatch):
    """Install the manual's example method as a plugin, and return its recipe's path."""
    page = (Path(__file__).parents[1] / "docs/methods/extending.md").read_text("utf-8")
    code, project, recipe, *_ = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    ((group, points),) = tomllib.loads(project)["project"]["entry-points"].items()
    write_file(tmp_path / "site/dgseg_blend.py", code)
    write_file(tmp_path / "site/dgseg_blend-1.dist-info/METADATA", "Name: dgseg-blend\nVersion: 1\n")
    write_file(
        tmp_path / "site/dgseg_blend-1.dist-info/entry_points.txt", f"[{group}]\nblend = {points['blend']}\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    return write_file(tmp_path / "blend.toml", recipe)
