"""Things that a rename or a move would break without any import error."""

import ast
import re
from collections import Counter

import pytest

from support.processes import ROOT

SOURCE = ROOT / "src" / "reknit"
TREES = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
FRAMEWORKS_OWN = {
    "variable",
    "self.loader",
    "step",
    "steps",
    "coordinator",
    "closures",
    "gradient",
    "loader",
    "iterator",
    "each",
    "module",
    "owner",
}
"""Variables that hold a framework's objects, whose private names happen to be reknit's too."""


def nodes(kind):
    return [(path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def package_of(path):
    return path.relative_to(SOURCE).parts[0]


def test_every_module_that_a_string_names_exists():
    texts = (node.value for _, node in nodes(ast.Constant) if isinstance(node.value, str))
    names = {
        name
        for text in texts
        for name in re.findall(r"(?:^|-m |from )(reknit(?:\.[a-z_]+)+)(?:\.?$| )", text)
    }
    assert "reknit.worker.consensus" in names
    paths = {name: SOURCE.parent.joinpath(*name.split(".")) for name in names}
    assert [
        name for name, path in paths.items() if not (path.is_dir() or path.with_suffix(".py").exists())
    ] == []


def test_each_public_class_name_has_one_meaning():
    names = Counter(node.name for _, node in nodes(ast.ClassDef) if not node.name.startswith("_"))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def test_no_package_uses_a_private_name_of_another():
    defined = {}
    for path, node in nodes(ast.Attribute | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        if not isinstance(node, ast.Attribute) or isinstance(node.ctx, ast.Store):
            defined.setdefault(getattr(node, "attr", None) or node.name, set()).add(package_of(path))
    used = [
        (path, node.attr)
        for path, node in nodes(ast.Attribute)
        if re.match("_[a-z]", node.attr) and ast.unparse(node.value) not in FRAMEWORKS_OWN
    ]
    assert len(used) > 1000
    assert [
        each for each in used if package_of(each[0]) not in defined.get(each[1], {package_of(each[0])})
    ] == []
    imported = [
        alias.name
        for _, node in nodes(ast.ImportFrom)
        if node.module.startswith("reknit")
        for alias in node.names
    ]
    assert [name for name in imported if name.startswith("_")] == []


def test_no_future_is_dropped_with_its_error():
    statements = [(path, ast.unparse(node)) for path, node in nodes(ast.Expr)]
    assert any(text.startswith("spawn(") for _, text in statements)
    assert [each for each in statements if re.match(r"(wait\(\[)?in_background\(", each[1])] == []


def test_checkpoints_read_no_environment_variable():
    files = list((SOURCE / "checkpoint").rglob("*.py"))
    assert files
    assert [path for path in files if re.search(r"os\.(environ|getenv)", path.read_text())] == []


ADAPTERS = {"lightning": "library.py", "transformers": "support.py"}
"""Each trainer's adapter, and its file that lists the library's names."""
FOR_ADAPTERS = re.compile(
    r"reknit\.(errors|state\.(holder|inputs|inventory)|worker\.(session|loops(\.\w+)?|trainers\.\w+))"
)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_reaches_storage_ranks_and_the_agent_only_through_what_trainers_share(adapter):
    imports = [node for path, node in nodes(ast.ImportFrom) if package_of(path) == adapter]
    outer = {node.module for node in imports if re.match(rf"reknit\.(?!{adapter}\.)", node.module)}
    assert "reknit.worker.trainers.run" in outer
    assert [name for name in outer if not FOR_ADAPTERS.fullmatch(name)] == []
    called = {
        ast.unparse(node.func).rpartition(".")[2]
        for path, node in nodes(ast.Call)
        if package_of(path) == adapter
    }
    assert called & {"Session", "between_steps", "request", "resize", "skip_first_batches"} == set()


def test_what_trainers_share_imports_neither_library():
    imported = {
        name.partition(".")[0]
        for path, node in nodes(ast.Import | ast.ImportFrom)
        if package_of(path) == "worker"
        for name in (
            [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
        )
    }
    assert "torch" in imported
    assert imported & {"lightning", "pytorch_lightning", "transformers"} == set()


@pytest.mark.parametrize(("adapter", "most"), [("lightning", 43), ("transformers", 18)])
def test_an_adapter_uses_only_the_private_names_that_it_checks(adapter, most):
    used, listed = set(), set()
    for path, node in nodes(ast.Attribute | ast.Constant | ast.keyword):
        if package_of(path) != adapter:
            continue
        if isinstance(node, ast.Attribute):
            used.add(node.attr if ast.unparse(node.value) not in ("self", "sys") else "")
        elif isinstance(node, ast.keyword):
            used.add(node.arg or "")
        elif isinstance(node.value, str):
            listed.update(re.findall(r"\b_[A-Za-z]\w+", node.value) if path.name == ADAPTERS[adapter] else ())
            used.add(node.value)
    used = {name for name in used if re.fullmatch(r"_[A-Za-z]\w+", name)}
    assert used - {"_is_running", "_modules"} == listed  # The adapter's own, and PyTorch's.
    assert len(listed) <= most
