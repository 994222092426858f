"""The gain from adapting to the frames that `dgseg pick` selects, against random frames.

    python benchmarks/picked_or_random.py DATA MODEL PICKED OUT

DATA is the sim2real directory, and PICKED the frames of its pool that MODEL picked. Each draw adapts MODEL to
the simulator and those frames' true labels, and then to as many random frames. It scores every second frame
of `camvid-dev`.
"""

import random
import shutil
import sys
from pathlib import Path

import dgseg
from dgseg.cli import configure_malloc
from dgseg.data.discovery.loading import open_dataset

DRAWS, STEPS = 3, 100


def main() -> None:
    data, model, picked, out = map(Path, sys.argv[1:])
    configure_malloc()
    pool = open_dataset(data / "camvid-pool")
    (list_path := out / "half.txt").parent.mkdir(parents=True, exist_ok=True)
    list_path.write_text(
        "\n".join(pair.image_path.name for pair in open_dataset(data / "camvid-dev").pairs[::2])
    )
    names = {pair.image_path.name for pair in open_dataset(picked).pairs}
    if unknown := names - {pair.image_path.name for pair in pool.pairs}:
        sys.exit(f"{picked} holds {min(unknown)}, which is not a frame of the pool.")
    for draw in range(DRAWS):
        for kind, pairs in (
            ("picked", [pair for pair in pool.pairs if pair.image_path.name in names]),
            ("random", random.Random(draw).sample(pool.pairs, len(names))),
        ):
            frames, run = out / f"{kind}-{draw}", out / f"run-{kind}-{draw}"
            for part, files in (
                ("images", [pair.image_path for pair in pairs]),
                ("labels", [pair.label_path for pair in pairs]),
            ):
                (frames / part).mkdir(parents=True, exist_ok=True)
                for file in files:
                    shutil.copyfile(file, frames / part / file.name)
            shutil.copyfile(pool.root / "classes.txt", frames / "classes.txt")
            dgseg.adapt(model, out=run, source=[data / "idda-train", frames], steps=STEPS, seed=draw)
            (result,) = dgseg.evaluate(run, f"{data}/camvid-dev@{list_path}", precision="auto")["results"]
            print(f"draw {draw}, {kind}: {result['miou']:.1f}", flush=True)


if __name__ == "__main__":
    main()
