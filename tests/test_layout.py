"""Imports point downward, with no cycles, and the tests mirror the source."""

import ast
import collections
import graphlib
import re

import pytest

from tests.support import ROOT

LAYERS = [
    {"__main__"}, {"cli"}, {"crashes"}, {"compat"}, {"config"}, {"factory"}, {"vector", "unity"},
    {"external", "pool"}, {"launch"}, {"settings"}, {"worker"}, {"adapters"}, {"supervisor"}, {"transport"}, {"data"},
    {"guest"}, {"system"}, {"testing"}, {"rollouts"}, {"tasks", "transitions"}, {"nests"},
    {"options", "records", "specs", "steps"}, {"errors", "log_folder", "sizes", "version"},
]  # fmt: skip
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "vecenv").rglob("*.py")
}
del MODULES["vecenv"]  # it only names what is public


def imports_of(module):
    """Wherever in the file they are: in a function, or for type checking alone."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            whole = [f"{node.module}.{alias.name}" for alias in node.names]
            found.update(name if name in MODULES else node.module for name in whole)
    return found & MODULES.keys()


def depth(module):
    return next(i for i, layer in enumerate(LAYERS) if module.split(".")[1] in layer)


def test_imports_point_downward():
    for module in MODULES:
        for other in imports_of(module):
            assert other.split(".")[1] == module.split(".")[1] or depth(other) > depth(module), (
                module,
                other,
            )


def test_no_modules_import_each_other():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def folders_under(top, pattern):
    return {path.parent.relative_to(ROOT / top).as_posix() for path in (ROOT / top).rglob(pattern)}


def test_each_folder_has_its_tests():
    assert folders_under("vecenv", "__init__.py") - {"testing"} == folders_under("tests", "test_*.py")


def test_drop_ins_reach_a_pool_only_through_their_own_class():
    for module in (name for name in MODULES if name.startswith("vecenv.compat.")):
        if module == "vecenv.compat._pool":
            continue
        assert not any(other.startswith("vecenv.pool") for other in imports_of(module)), module
        owners = {"self", "super()"}
        if module == "vecenv.compat.mlagents":
            owners |= {"manager", "EngineConfig"}  # ML-Agents' own, and no part of a pool
        for node in ast.walk(ast.parse(MODULES[module].read_text())):
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                assert ast.unparse(node.value) in owners, ast.unparse(node)
                assert node.attr != "_pool", module


def classes_of(module):
    return [node for node in ast.parse(MODULES[module].read_text()).body if isinstance(node, ast.ClassDef)]


def test_each_class_has_a_docstring_and_a_name_of_its_own():
    classes = [node for module in MODULES for node in classes_of(module)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    counts = collections.Counter(node.name for node in classes)
    # SB3 and MAPPO both call theirs that.
    assert {name: count for name, count in counts.items() if count > 1} == {"SubprocVecEnv": 2}


@pytest.mark.parametrize("heading", ["One step", "One crash"])
def test_the_walk_throughs_name_functions_that_exist(heading):
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    named = set(re.findall(r"`([A-Z]\w+\.\w+)`", section))
    existing = {
        f"{kind.name}.{node.name}"
        for module in MODULES
        for kind in classes_of(module)
        for node in kind.body
        if isinstance(node, ast.FunctionDef)
    }
    assert len(named) > 10
    assert named - existing == set()
