"""Private PyTorch names stay in `remat_opt/torch/private/`."""

import ast
from pathlib import Path

import remat_opt

ROOT = Path(remat_opt.__file__).parent
NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """What it imports from PyTorch, and the attributes of other objects that it reaches for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".strip(".").split(".") for x in node.names]
            yield from (name for path in paths if path[0] == "torch" for name in path)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node.attr


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            yield node.attr
        elif isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def test_no_other_folder_uses_a_private_name():
    trees = {
        path: ast.parse(path.read_text()) for path in ROOT.rglob("*.py") if "private" not in path.parent.name
    }
    allowed = {name for tree in trees.values() for name in own_names(tree)} | NAMED_TUPLES | {"_getframe"}
    found = {
        (str(path.relative_to(ROOT)), name)
        for path, tree in trees.items()
        if ROOT / "torch" in path.parents
        for name in private_names(tree)
        if is_private(name) and name not in allowed
    }
    assert not found
