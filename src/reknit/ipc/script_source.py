"""Reads a script and its own modules. This loads before the script, so it imports little."""

import ast
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

_MOST_FILES = 200


def entry_files(command: list[str], path: Sequence[str] = ("",)) -> list[str]:
    """Return the files that Python runs first. A module is looked for in the folders of `path`."""
    if command[0] != "-m":
        return command[:1]
    return next(filter(None, (_files_of(command[1], folder, "__main__.py") for folder in path)), [])


def nodes_in(file: str) -> Iterator[ast.AST]:
    return ast.walk(_parse(file))


def imported_by(node: ast.AST) -> list[str]:
    """Return the modules that a statement names, and the names that it takes from them."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    names = [alias.name for alias in node.names]
    return [node.module, *names, *(f"{node.module}.{name}" for name in names)] if node.module else names


def project_nodes(
    command: list[str], path: Sequence[str] = (), *, only_certain: bool = False
) -> Iterator[ast.AST]:
    """Yield the nodes of the script, and of the modules that it imports from beside it or from `path`.

    With `only_certain`, these are the statements that depend on no condition.
    """
    roots = ["" if command[0] == "-m" else os.path.dirname(os.path.realpath(command[0])), *path]
    files = entry_files(command, roots)
    entries = set(files)
    for file in files:
        tree = _parse(file)
        for node in _certain(tree.body, {}, is_main=file in entries) if only_certain else ast.walk(tree):
            yield node
            level = node.level if isinstance(node, ast.ImportFrom) else 0
            folders = [os.path.normpath(os.path.join(file, *[".."] * level))] if level else roots
            # reknit's own source, which a package puts on the path, names every framework and trainer.
            for name in (each for each in imported_by(node) if each.partition(".")[0] != "reknit"):
                found = next(filter(None, (_files_of(name, each) for each in folders)), [])
                files += [each for each in found if len(files) < _MOST_FILES and each not in files]


def _files_of(module: str, folder: str, *inside: str) -> list[str]:
    """Return the files that importing a module from a folder runs."""
    parts = module.split(".")
    packages = [os.path.join(folder, *parts[: end + 1]) for end in range(len(parts))]
    files = [os.path.join(each, "__init__.py") for each in packages]
    files += [f"{packages[-1]}.py", *(os.path.join(packages[-1], each) for each in inside)]
    return list(filter(os.path.isfile, files))


def _certain(
    body: Iterable[ast.stmt], functions: dict[str, ast.FunctionDef], *, is_main: bool
) -> Iterator[ast.stmt]:
    """Yield the statements that run whatever the arguments are, also in a function that those call."""
    for statement in body:
        yield statement
        inner: list[ast.stmt] = []
        if isinstance(statement, ast.FunctionDef):
            functions[statement.name] = statement
        elif isinstance(statement, ast.Try | ast.With):
            inner = statement.body
        elif isinstance(statement, ast.If):
            inner = (
                statement.body if is_main and ast.unparse(statement.test) == "__name__ == '__main__'" else []
            )
        elif isinstance(statement, ast.Expr | ast.Assign | ast.Raise):
            called = [ast.unparse(each.func) for each in ast.walk(statement) if isinstance(each, ast.Call)]
            inner = [line for name in called if name in functions for line in functions.pop(name).body]
        yield from _certain(inner, functions, is_main=is_main)


def _parse(file: str) -> ast.Module:
    with suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
        return ast.parse(source.read())
    return ast.Module([], [])
