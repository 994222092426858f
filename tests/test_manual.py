"""The manual's commands, as Bash expands them, with tiny recipes on synthetic data, and its links."""

import csv
import io
import json
import re
import shutil
import subprocess
from collections import Counter
from copy import deepcopy
from functools import partial
from itertools import pairwise
from pathlib import Path

import httpx2
import numpy as np
import pytest
from cityscapesscripts.helpers.labels import labels as CITYSCAPES_LABELS
from PIL import Image
from support import install_example_method, make_synthetic_pair, make_video, read_labels, run_cli, write_file
from typer.main import get_command

import dgseg
from dgseg.api.demo import run_demo
from dgseg.api.label import LabelProject
from dgseg.cli.commands import app
from dgseg.cli.options import parse_overrides
from dgseg.evaluation.protocols import get_protocol
from dgseg.exports import model_export
from dgseg.media.images import read_image
from dgseg.recipes.resolve import resolve_recipe
from dgseg.recipes.shipped import BUILTIN_RECIPES
from dgseg.recipes.tables import merge_tables
from dgseg.report.signature import is_report_file

ROOT = Path(__file__).parents[1]
PAGES = {
    file.relative_to(ROOT).as_posix(): file.read_text("utf-8")
    for file in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
ONLY_PARSED = ["docs/clusters.md", "docs/reproducing.md"]
"""They need a cluster, or weights and datasets that cannot be fetched."""
ENTRY_PAGES = ["README.md", "docs/quickstart.md"]
"""Their servers are run too, whereas those of the other pages are only parsed."""
IMAGE_SIZE = (48, 64)
COMMANDS = get_command(app).commands
SHELL = r"""
set -e
PATH= DATA=benchmark SLURM_ARRAY_TASK_ID=1
dgseg() { printf '%s\t' "$@"; echo; }
torchrun() { while [[ $1 != dgseg ]]; do shift; done; "$@"; }
srun() { "$@"; }
seq() { eval echo "{$1..$2}"; }
for name in curl cvat-cli head hf pip pytest python python3 python3.14 sbatch scontrol source uv; do
    eval "$name() { :; }"
done
"""


def find_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [code for language, code in matches if language in languages]


def list_commands(page):
    script = re.sub(
        r"\.venv/bin/|^exec ", "", "".join(find_code_blocks(page, "", "bash")), flags=re.MULTILINE
    )
    result = subprocess.run(["bash", "-c", SHELL + script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return [line.replace("\t/data/", "\tpublic/").split("\t")[:-1] for line in result.stdout.splitlines()]


def use_tiny_recipes(patch):
    patch.setitem(run_demo.__kwdefaults__, "scenes", (4, 1))
    for name, table in BUILTIN_RECIPES.items():
        encoder = resolve_recipe(name).encoder.name
        small = {"vit": "test_vit", "mit": "test_mit"}.get(encoder[:3], "test_resnet")
        changes = {"steps": 1, "batch_size": 4, "encoder": {"name": small, "weights": "random", "blocks": 0}}
        changes |= {"head": {"width": 16}, "augment": {"crop": 48, "resize": {"size": "64x48"}}}
        patch.setitem(BUILTIN_RECIPES, name, merge_tables(table, changes))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The files that the manual assumes. Each image shows road, car and sky."""
    root, rng = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    train_ids, ids, mapillary = np.uint8([[0, 13, 10], [7, 26, 23], [13, 55, 27]])

    def write_pairs(image_path, label_path="", values=train_ids, count=2):
        for index in range(1, count + 1):
            image, label = make_synthetic_pair(rng)
            write_file(root / image_path.format(index), image)
            if label_path:
                write_file(root / label_path.format(index), values[label])

    benchmark = ["idda-train", "carla-train", "idda-rain", "camvid-dev", "camvid-test", "kitti-test"]
    benchmark += ["hrf-train", "chase-test", "deepcrack-train", "cfd-test", "thin-lines"]
    user_datasets = ["sim", "other-sim", "real", "real-dev", "real-test", "mine"]
    for name in [
        "my-data",
        *(f"data/{name}" for name in user_datasets),
        *(f"benchmark/{name}" for name in benchmark),
    ]:
        write_pairs(
            name + "/images/{}.png",
            name + "/labels/{}.png",
            count=4 if name.endswith(("/sim", "lines")) else 2,
        )
        write_file(
            root / name / "classes.txt",
            "\n".join(label.name for label in CITYSCAPES_LABELS if not label.ignoreInEval),
        )
    for name in ("data/sim", "benchmark/thin-lines"):
        write_file(root / name / "dataset.toml", "[holdout]\nshare = 0.3\n")
    city = "ulm/ulm_000001_00000{}"
    images, labels = f"/{city}_leftImg8bit.png", f"/{city}_gtFine_labelIds.png"
    write_pairs("public/cityscapes/leftImg8bit/val" + images, "public/cityscapes/gtFine/val" + labels, ids)
    write_pairs("public/cityscapes/leftImg8bit/test" + images, f"their-masks/{city}.png", ids)
    write_pairs("public/gta5/images/train/0000{}.png", "public/gta5/labels/train/0000{}.png", ids)
    write_pairs("public/bdd100k/images/10k/val/{}.jpg", "public/bdd100k/labels/sem_seg/masks/val/{}.png")
    images, labels = (f"public/mapillary/validation/{part}/{{:022}}" for part in ("images", "labels"))
    write_pairs(images + ".jpg", labels + ".png", mapillary)
    for name in ("photo.jpg", "photos/{}.jpg", "typical-photos/{}.jpg"):
        write_pairs(name)
    write_pairs("frames/{}.png", count=24)
    write_pairs("benchmark/camvid-pool/images/{}.png", count=24)
    make_video(root / "drive.mp4", [0, 40])
    write_file(root / "mine.toml", 'base = "baseline-small"\n[loss]\ndice = 1\n')
    with pytest.MonkeyPatch.context() as patch:
        use_tiny_recipes(patch)
        for name, recipe in (("revt", "revt-small"), ("revt-b2", "revt-b2"), ("fast", "fast")):
            dgseg.train(recipe, root / "data/sim", root / "runs" / name, eval=root / "data/real")
    for name, member in (("a", 0), ("b", 1)):
        shutil.copy(root / f"runs/revt/members/{member}/model.safetensors", root / f"{name}.safetensors")
    return root


@pytest.fixture(scope="module")
def cached_onnx_graphs():
    """Several commands export the same network, and tracing it takes most of their time."""
    graphs, to_onnx = {}, model_export.to_onnx

    def get_graph(network, *options):
        key = *(tensor.numpy().tobytes() for tensor in network.state_dict().values()), *options
        if key not in graphs:
            graphs[key] = to_onnx(network, *options)
        return deepcopy(graphs[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_export, "to_onnx", get_graph)
        yield


@pytest.mark.usefixtures("cached_onnx_graphs")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "", "python") and page not in ONLY_PARSED]
)
@pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")
def test_page_commands_run(page, home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    use_tiny_recipes(monkeypatch)
    # After one step from random weights, an adaptation is worse or better by chance.
    monkeypatch.setattr("dgseg.runs.selection.is_regression", lambda _: False)
    install_example_method(Path.cwd(), monkeypatch)
    code, lines = "".join(find_code_blocks(page, "python")), list_commands(page)
    assert code or lines
    for name in ("revt", "fast"):
        if re.search(rf'--out runs/{name}\s|train\(.*"runs/{name}"', PAGES[page]):
            shutil.rmtree(f"runs/{name}")  # the page makes its own
    for line in lines:
        if line[0] in SERVER_CHECKS:
            if page in ENTRY_PAGES:
                run_server(line, monkeypatch, capsys)
            else:
                COMMANDS[line[0]].make_context(line[0], line[1:])
            continue
        shortened = [line[0], *("2" if before == "--steps" else word for before, word in pairwise(line))]
        assert run_cli(*shortened) == 0, line
        if page in ENTRY_PAGES:
            check_entry_output(line, capsys.readouterr().out)
        check_output(line)
    exec(code, variables := {})
    if page == "docs/quickstart.md":
        assert variables["mask"].shape == IMAGE_SIZE


def get_option(line, name):
    return line[line.index(name) + 1]


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def check_output(line):
    if "--out" in line:
        out = Path(get_option(line, "--out"))
        if line[0] in ("train", "adapt", "export", "average") and "--member" not in line:
            assert dgseg.load(out).predict("photo.jpg").shape == IMAGE_SIZE
        elif line[0] == "pick":
            assert len(dgseg.SegDataset(out)) == int(get_option(line, "--count"))
        elif line[0] == "predict":
            assert any(out.glob("masks/**/*.png")) and (out / "summary.csv").is_file()


def check_entry_output(line, stdout):
    """What the README and the quick start say that each command writes, beyond `check_output`."""
    if line[0] == "demo":
        assert read_image(Path("dgseg-demo/overview.jpg")).std() > 0
        assert is_report_file(Path("dgseg-demo/run/report.html"))
    elif line[0] == "check":
        assert stdout.count("No problems.") == len(line) - 1
    elif "--eval" in line:
        run, dataset = Path(get_option(line, "--out")), get_option(line, "--eval")
        assert json.loads((run / "results.json").read_text())["results"][-1]["dataset"] == dataset
        assert is_report_file(run / "report.html")
    elif line[0] == "predict":
        check_predictions(line, Path(get_option(line, "--out")))


def check_predictions(line, out):
    rows = {Path(row["file"]).name: row for row in read_rows(out / "summary.csv")}
    assert rows.keys() == {"1.jpg", "2.jpg", "drive.mp4"}
    assert all(0 <= float(row["trust"]) <= 1 and (out / row["output"]).is_file() for row in rows.values())
    assert {path.name for path in out.glob("overlays/**/*.*")} == rows.keys()
    row, model = rows["1.jpg"], dgseg.load(line[1])
    mask = np.array(Image.open(out / row["output"]))
    assert (mask == model.predict("photos/1.jpg")).mean() > 0.99
    pixel_counts = Counter(model.classes[index] for index in mask.flat)
    if "--measure" in line:
        measurements = (
            entry for entry in read_rows(out / "measurements.csv") if entry["file"] == row["file"]
        )
        assert Counter({entry["class"]: int(entry["pixel_count"]) for entry in measurements}) == pixel_counts
    if "--polygons" in line:
        (path,), areas = out.glob("polygons/**/1.geojson"), Counter()
        for feature in json.loads(path.read_text())["features"]:
            areas[feature["properties"]["class"]] += feature["properties"]["area"]
        assert areas == pixel_counts


def check_label_server(line, client):
    """Label the first ten pixels of one image, through the page's API."""
    out, image_paths = Path(get_option(line, "--out")), sorted(Path(line[1]).iterdir())
    assert "<title>dgseg label</title>" in client.get("").text
    images = client.get("api/project").json()["images"]
    assert sorted(image["name"] for image in images) == [path.name for path in image_paths]
    edit = {"id": "edit", "kind": "paint", "region": [0, 10], "class_index": 1}
    client.post(f"api/images/{image_paths[0].stem}/edits", json=edit).raise_for_status()
    assert (out / "classes.txt").read_text().split() == get_option(line, "--classes").split(",")
    assert (out / "images" / image_paths[0].name).read_bytes() == image_paths[0].read_bytes()
    (mask,) = read_labels(out).values()
    assert np.flatnonzero(np.equal(mask, 1)).tolist() == list(range(10)) and np.max(mask) == 255


def check_prediction_server(line, client):
    response = client.post("v1/predict", content=Path("photo.jpg").read_bytes()).raise_for_status()
    mask = np.array(Image.open(io.BytesIO(response.content)))
    assert (mask == dgseg.load(line[1]).predict("photo.jpg")).mean() > 0.99


SERVER_CHECKS = {"label": check_label_server, "serve": check_prediction_server}


def run_server(line, monkeypatch, capsys):
    """Run the command on a free port. Instead of waiting for Ctrl-C, check the server and then stop it."""
    checked_urls = []

    def check_and_interrupt():
        url = capsys.readouterr().out.split()[-1]
        with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
            SERVER_CHECKS[line[0]](line, client)
        checked_urls.append(url)
        raise KeyboardInterrupt

    monkeypatch.setattr(dgseg, "LabelProject", partial(LabelProject, sam=None))
    monkeypatch.setattr("dgseg.web.server.open_browser", lambda _url: None)
    for module in ("dgseg.cli.label", "dgseg.api.serve"):
        monkeypatch.setattr(f"{module}.sleep_forever", check_and_interrupt)
    assert run_cli(*line, "--port", 0) == 0 and checked_urls, line


@pytest.mark.parametrize("page", ONLY_PARSED)
def test_page_commands_parse_and_recipes_resolve(page):
    lines = list_commands(page)
    assert len(lines) > 3
    for name, *arguments in lines:
        parameters = COMMANDS[name].make_context(name, arguments).params
        get_protocol(parameters.get("protocol") or "model")
        for recipe in {"train": [parameters.get("recipe")], "compare": parameters.get("recipes")}.get(
            name, []
        ):
            changes = parse_overrides(parameters["set" if name == "train" else "overrides"])
            if name == "compare" and not resolve_recipe(recipe).reference_count:
                changes.pop("augment.references", None)
            assert resolve_recipe(recipe, changes).steps > 1000


def test_reference_lists_all_commands_and_only_real_options():
    (synopsis, *_) = find_code_blocks("docs/reference/commands.md", "text")
    listed = dict(re.findall(r"^dgseg (\w+)(.*(?:\n .*)*)", synopsis, re.MULTILINE))
    assert listed.keys() == COMMANDS.keys()
    for name, text in listed.items():
        assert set(re.findall(r"--[\w-]+", text)) <= {
            option for p in COMMANDS[name].params for option in p.opts
        }


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_scripts_exist(page):
    for script in re.findall(r"\b(?:benchmarks|tests)/\w+\.py", PAGES[page]):
        assert (ROOT / script).is_file()
    for link in re.findall(r"\]\(([^)\s:]+)\)", PAGES[page]):
        path, _, anchor = link.partition("#")
        file = (ROOT / page).parent / path if path else ROOT / page
        assert file.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], link
    assert page == "README.md" or f"({page})" in PAGES["README.md"]


def test_result_tables_match_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import render_results

    results = json.loads(render_results.RESULTS_PATH.read_text("utf-8"))
    page = PAGES["docs/results.md"]
    assert render_results.format_scores(results) in page
    assert render_results.render_page(page, results) == page
