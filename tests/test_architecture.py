"""Imports point one way, and private names of torch and JAX stay in `compat`."""

import ast
import configparser

from tests.helpers import ROOT

PACKAGE = ROOT / "dynamo_xla"
FILES = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "lowering").rglob("*.py")})
#: A part may import itself, and the parts on earlier rows.
LAYERS = [
    {"counters", "dtypes", "environment", "errors", "layout", "model"},
    {"compat", "metrics", "notices"},
    {"devices", "executable", "user_code"},
    {"lowering", "runtime"},
    {"compiling"},
    {"graph"},
    {"frontend"},
    {"training", "eager"},
    {"bundle", "diagnostics", "integrations"},
    {"backend", "models"},
    {"serving"},
    {"cli"},
    {"__init__", "__main__"},
]
LAYER_OF = {part: number for number, row in enumerate(LAYERS) for part in row}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    upward = [
        (path.name, name)
        for path in FILES
        for name in imported(path)
        if name.startswith("dynamo_xla.")
        and (used := name.split(".")[1]) != part_of(path)
        and LAYER_OF[used] >= LAYER_OF[part_of(path)]
    ]
    assert len(FILES) > 80 and upward == []


def test_private_names_stay_in_compat():
    def dotted_names(path):
        attributes = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)
        )
        return [*imported(path), *map(ast.unparse, attributes)]

    private = [
        (path.name, name)
        for path in FILES
        if part_of(path) != "compat"
        for name in dotted_names(path)
        if name.startswith(("torch.", "jax.", "jaxlib.")) and not name.startswith("torch.ops.")
        if any(piece.startswith("_") and not piece.startswith("__") for piece in name.split("."))
    ]
    assert private == []


def test_every_package_is_shipped():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in FILES}
    assert set(settings["options"]["packages"].split()) == packages
