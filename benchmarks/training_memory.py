"""Peak training memory over up to ten times `spcnet-small`'s steps, with a small batch.

python benchmarks/training_memory.py DATA
"""

import argparse
import tempfile
from pathlib import Path

from data_scale import measure_peak_megabytes

SMALL = (
    "batch_size=2",
    "augment.crop=64",
    "head.width=32",
    "encoder.name=resnet10t",
    "encoder.weights=random",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    options = parser.parse_args()
    overrides = [part for change in SMALL for part in ("--set", change)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        for steps in (600, 6000):
            command = (
                "train",
                "spcnet-small",
                "--source",
                options.data,
                "--out",
                Path(temporary_directory, str(steps)),
            )
            peak = measure_peak_megabytes(*command, "--steps", steps, *overrides)
            print(f"{steps} steps: peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
