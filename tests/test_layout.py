"""Imports point downward, with no cycles, and the tests mirror the source."""

import ast
import graphlib

from tests.support import ROOT

LAYERS = [
    {"__main__"}, {"cli", "compat"}, {"config"}, {"factory"}, {"vector", "unity"}, {"external", "pool"}, {"launch"},
    {"settings"}, {"worker"}, {"adapters"}, {"supervisor"}, {"transport"}, {"data"}, {"guest"}, {"system"}, {"testing"},
    {"rollouts"}, {"options", "records", "specs", "steps"}, {"errors", "log_folder", "sizes", "version"},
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


def test_each_folder_has_its_tests():
    folders = {path.parent.name for path in (ROOT / "vecenv").glob("*/__init__.py")} - {"testing"}
    assert folders == {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}


def test_drop_ins_reach_into_no_pool():
    for module in (name for name in MODULES if name.startswith("vecenv.compat.")):
        assert not any(other.startswith("vecenv.pool") for other in imports_of(module)), module
        for node in ast.walk(ast.parse(MODULES[module].read_text())):
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                assert ast.unparse(node.value) in ("self", "super()") and node.attr != "_pool", ast.unparse(
                    node
                )
