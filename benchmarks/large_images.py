"""Time and peak memory of `dgseg predict` on large images, with few classes and many.

The network is `fast`'s, with random weights. `--encoder test_vit` removes nearly all of its time, and so
shows that of everything else.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2

import dgseg
from dgseg.data.classes import assign_class_colours
from dgseg.data.synthetic_scenes import render_scene
from dgseg.media.sizing import TilingRule
from dgseg.modelfile.build import ConfiguredModel, build_network
from dgseg.modelfile.config import Architecture, ModelConfig, Provenance
from dgseg.modelfile.storage import save_model
from dgseg.models.settings import EncoderLayout

TILED, DOWNSAMPLED = TilingRule().with_window(448), TilingRule(size="0.4MP")
CASES = [(2, TILED, 25), (2, TILED, 100), (150, TILED, 100), *[(150, DOWNSAMPLED, 12)] * 3]
"""Classes, rule and megapixels. The last is repeated, to show whether its memory is steady."""


def main() -> None:
    fast = dgseg.Recipe.named("fast")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default=fast.encoder.name)
    architecture = Architecture(encoder=EncoderLayout(name=parser.parse_args().encoder), head=fast.head)
    print("| classes | rule | megapixels | CPU seconds | peak GB |\n" + "|---" * 5 + "|")
    for count, rule, megapixels in CASES:
        classes = tuple(f"class {index}" for index in range(count))
        config = ModelConfig(
            architecture=architecture,
            classes=classes,
            colours=assign_class_colours(classes),
            resize=rule,
            provenance=Provenance(made_by="train"),
        )
        with tempfile.TemporaryDirectory() as temporary_directory:
            model, image = (
                Path(temporary_directory, "model.safetensors"),
                Path(temporary_directory, "image.jpg"),
            )
            save_model(ConfiguredModel(build_network(config), config), model)
            size = TilingRule(size=f"{megapixels}MP").compute_size(3, 4)
            cv2.imwrite(str(image), cv2.resize(render_scene("day", 0)[0], size[::-1]))
            command = [
                sys.executable,
                "-m",
                "dgseg",
                "predict",
                model,
                image,
                "--out",
                f"{temporary_directory}/out",
            ]
            command.append("--overwrite")
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
        if status:
            sys.exit(f"predict failed on {megapixels} megapixels")
        title = f"tiles of {rule.window}" if rule.window else rule.size
        print(f"| {count} | {title} | {megapixels} | {seconds:.0f} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
