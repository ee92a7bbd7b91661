"""Imports point one way, wherever in a file they stand."""

import ast
from graphlib import TopologicalSorter

import pytest

from support import ROOT

# Each may import only those before it. A folder's own files come after its sub-packages.
LAYERS = [
    "schemas",
    "projections.fold",
    "projections.drift",
    "projections.shard",
    "projections.tables",
    "projections.history",
    "projections",
    "streams.util",
    "streams.simulation",
    "streams.log",
    "streams.outputs",
    "streams.checkpoints",
    "streams.replay",
    "streams.history",
    "streams.worker",
    "streams.transfer",
    "streams.producer",
    "streams.blocking_producer",
    "streams.bridges",
    "streams",
    "api",
    "infra",
    "cli",
]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for folder in LAYERS
    for file in (ROOT / folder).rglob("*.py")
}


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                found.add(whole if whole.removeprefix("resledger.") in FILES else node.module)
    return {name.removeprefix("resledger.") for name in found if name.startswith("resledger.")}


GRAPH = {module: imports(module) for module in FILES}


def layer(module):
    return max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_imports_only_those_below_it(name):
    used = {layer(other) for module in GRAPH if layer(module) == name for other in GRAPH[module]}
    assert used <= ({name} if name == "infra" else set(LAYERS[: LAYERS.index(name) + 1]))


def test_every_sub_package_is_a_layer():
    packages = {name for name, file in FILES.items() if file.name == "__init__.py"}
    assert {name for name in packages if name.count(".") < 2} <= set(LAYERS)


def test_no_modules_import_each_other_in_a_cycle():
    assert set(TopologicalSorter(GRAPH).static_order()) == FILES.keys()
