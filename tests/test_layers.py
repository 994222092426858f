"""The dependency rules between dgseg's packages."""

import ast
import re
import tokenize
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src" / "dgseg"
LAYERS = (
    "cli",
    "api",
    "web",
    "experiments",
    "runs",
    "report",
    "labelling",
    "training",
    "recipes",
    "evaluation",
    "outputs",
    "exports",
    "inference",
    "modelfile",
    "methods",
    "models",
    "augment",
    "data",
    "media",
)
"""A package may import itself, the packages after it, and the top-level modules."""
TOP_LEVEL_MODULES = {path.stem for path in SOURCE_DIRECTORY.glob("[!_]*.py")}
MODULE_PATHS = {
    ".".join(path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts): path
    for path in SOURCE_DIRECTORY.rglob("*.py")
}
METHOD_NAME_PATTERN = re.compile(
    "revt|spc_?net|style_?projection|semantic_?clustering|(?<![a-z])ibn|robustnet|sansaw|wildnet|mldg|pinthemem|drpc|fsdr",
    re.IGNORECASE,
)
METHOD_AWARE_PREFIXES = ("dgseg.methods.", "dgseg.recipes.", "dgseg.experiments.published.", "dgseg.__init__")


def iter_imported_names(path):
    """The dotted dgseg names that a file imports, also in functions and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.split(".")[0] == "dgseg")


def find_forbidden_imports(paths, allowed_names):
    """`allowed_names` are packages and top-level modules; "dgseg" stands for the public interface."""
    return [
        f"{path} imports {name}"
        for path in paths
        for name in iter_imported_names(path)
        if name.split(".")[:2][-1] not in allowed_names
    ]


def test_layers_list_every_package():
    assert sorted(LAYERS) == sorted(path.parent.name for path in SOURCE_DIRECTORY.glob("*/__init__.py"))


@pytest.mark.parametrize("package", LAYERS)
def test_package_imports_only_lower_layers(package):
    allowed_names = {*LAYERS[LAYERS.index(package) :], *TOP_LEVEL_MODULES}
    if package == "cli":
        allowed_names.add("dgseg")
    assert find_forbidden_imports((SOURCE_DIRECTORY / package).rglob("*.py"), allowed_names) == []


def test_top_level_modules_import_no_package():
    assert find_forbidden_imports(SOURCE_DIRECTORY.glob("[!_]*.py"), TOP_LEVEL_MODULES) == []


def test_import_graph_has_no_cycle():
    graph = {
        module: {target for name in iter_imported_names(path) for target in (name, name.rpartition(".")[0])}
        for module, path in MODULE_PATHS.items()
    }
    assert "dgseg.errors" in graph["dgseg.files"]
    TopologicalSorter(graph).prepare()


def test_generic_code_names_no_method():
    """Only identifiers count: strings and comments may name a paper, as protocols and presets do."""
    for module, path in MODULE_PATHS.items():
        if not module.startswith(METHOD_AWARE_PREFIXES):
            with path.open("rb") as source:
                tokens = tokenize.tokenize(source.readline)
                identifiers = {token.string for token in tokens if token.type == tokenize.NAME}
            assert list(filter(METHOD_NAME_PATTERN.search, identifiers)) == [], path
