"""Imports point one way, and private names of torch and JAX stay in `compat`."""

import ast
import configparser
import graphlib
import inspect
import re
from pathlib import Path

import dynamo_xla
from dynamo_xla.lowering import registry
from dynamo_xla.lowering.targets.cpu import CPU
from tests.helpers import ROOT

PACKAGE = Path(dynamo_xla.__file__).parent  # the installed copy, if the tests run on one
FILES = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "lowering").rglob("*.py")})
#: A part may import itself, and the parts on earlier rows.
LAYERS = [
    {"dtypes", "environment", "errors", "gc_tuning", "layout", "metrics", "model", "progress"},
    {"block_formats", "compat", "waiting"},
    {"devices", "executable", "kernels", "user_code"},
    {"lowering", "runtime"},
    {"compiling"},
    {"graph"},
    {"frontend"},
    {"training", "eager"},
    {"api"},
    {"bridge", "bundle", "diagnostics", "integrations"},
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
    packages = {".".join(path.parent.relative_to(PACKAGE.parent).parts) for path in FILES}
    assert set(settings["options"]["packages"].split()) == packages


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def test_no_modules_import_each_other_in_a_circle():
    modules = {module_of(path): path for path in FILES if path.name != "__init__.py"}
    needs = {
        module: {
            m for name in imported(path) for m in (name, name.rpartition(".")[0]) if m in modules
        }
        for module, path in modules.items()
    }
    assert needs["dynamo_xla.graph.segment"] > {"dynamo_xla.graph.events"}
    graphlib.TopologicalSorter(needs).prepare()


def test_portable_code_never_asks_where_it_is():
    portable = [p for p in FILES if part_of(p) == "lowering" and "targets" not in p.parts]
    asking = [
        path.name
        for path in portable
        if path != PACKAGE / "lowering" / "__init__.py"
        and (
            any(".targets" in name for name in imported(path))
            or "target.name ==" in path.read_text()
        )
    ]
    assert len(portable) > 40 and asking == []


def test_compat_goes_by_its_own_names():
    trees = [ast.parse(path.read_text()) for path in FILES]
    imports = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
    assert not [a for n in imports if n.module == "dynamo_xla.compat" for a in n.names if a.asname]
    assert not [path.name for path in FILES if any("mock" in name for name in imported(path))]


def test_keys_of_node_meta_are_never_spelled_out():
    spelled = re.compile(r"""\.meta(\[|\.get\()["']""")
    assert not [p.name for p in FILES if part_of(p) != "compat" and spelled.search(p.read_text())]


def test_rules_carry_their_ops_signature():
    rules = [(op, rule.function) for op, rule in registry.built_in_rules().items()]
    rules += [*registry.own_decompositions().items(), *CPU.replacements.items()]
    hidden, checked = [], 0
    for op, function in rules:
        plain = inspect.unwrap(getattr(function, "func", function))
        if not hasattr(op, "_schema") or not getattr(plain, "__module__", "").startswith(
            "dynamo_xla"
        ):
            continue  # a building block, control flow, or a row that names one of JAX's functions
        signature, arguments = inspect.signature(function), op._schema.arguments
        checked += 1
        try:
            signature.bind(
                *[a for a in arguments if not a.kwarg_only],
                **{a.name: a for a in arguments if a.kwarg_only},
            )
        except TypeError as error:
            hidden.append(f"{op}: {error}")
        hidden += [str(op) for p in signature.parameters.values() if p.kind is p.VAR_POSITIONAL]
    assert checked > 500 and hidden == []
