"""Reads from a script's source the few things that must be known before it runs.

CUDA reads its variable before any import can show which framework trains, and a start-up can hang before
it reaches `Run`.
"""

import ast
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from reknit.ipc.script_source import entry_files, imported_by, nodes_in, project_nodes, reached_nodes

_IMPORTS_OF_RUN = {"Run", *(f"reknit.{each}" for each in ("tensorflow.fit", "transformers", "lightning"))}
_WAYS_INTO_RUN = ".Run", "tensorflow.fit", "transformers.attach", "lightning.attach"
_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}
_TRAINS_WITH_TENSORFLOW = {"tf.distribute", "tensorflow.distribute", "reknit.tensorflow"}
_SIGNS_OF_PYTORCH = {
    *("accelerate", "composer", "deepspeed", "diffusers", "fastai", "ignite", "lightning"),
    *("lightning_fabric", "peft", "pytorch_lightning", "sentence_transformers", "timm", "trl"),
    *("torch", "torchaudio", "torchmetrics", "torchtune", "torchvision"),
    *("transformers.Trainer", "transformers.Seq2SeqTrainer", "'LOCAL_RANK'"),
}


def names_in(command: list[str]) -> set[str]:
    """Return the packages that the script imports, and the names that it takes from them."""
    return {name.partition(".")[0] for node in _own_nodes(command) for name in imported_by(node)}


def uses_run(command: list[str], *, follows_imports: bool = True) -> bool:
    return _names_run(_own_nodes(command)) or (follows_imports and _names_run(_reached_nodes(command)))


def gives_all_ranks_the_same_data(command: list[str]) -> bool:
    """Return whether it trains only with Keras's `fit`, and no rank reads a share of its own."""
    if not names_in(command) & _TENSORFLOW:
        return False
    names = set[str]()
    for node in (nodes := list(_reached_nodes(command))):
        names.update(imported_by(node))
        if isinstance(node, ast.Attribute) and node.attr in ("fit", "Run", "Records"):
            names.add(ast.unparse(node))
    has_fit = _has_fit_under_an_alias(nodes) or any(name.endswith("tensorflow.fit") for name in names)
    return has_fit and not any(name.endswith((".Run", ".Records")) for name in names)


def _reached_nodes(command: list[str]) -> Iterable[ast.AST]:
    return reached_nodes(command, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def _own_nodes(command: list[str]) -> Iterator[ast.AST]:
    return (node for path in entry_files(command) for node in nodes_in(path))


def _names_run(nodes: Iterable[ast.AST]) -> bool:
    has_reknit, has_run = False, _has_fit_under_an_alias(nodes := list(nodes))
    for node in nodes:
        imported = imported_by(node)
        has_reknit |= any(name.partition(".")[0] == "reknit" for name in imported)
        has_run |= not _IMPORTS_OF_RUN.isdisjoint(imported)
        if isinstance(node, ast.Attribute) and node.attr in ("Run", "fit", "attach"):
            has_run |= ast.unparse(node).endswith(_WAYS_INTO_RUN)
    return has_reknit and has_run


def _has_fit_under_an_alias(nodes: list[ast.AST]) -> bool:
    """Return whether it has `rtf.fit` after `import reknit.tensorflow as rtf`, or the like."""
    calls = {
        f"{alias.asname}.fit"
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom) and "reknit.tensorflow" in imported_by(node)
        for alias in node.names
        if alias.name in ("tensorflow", "reknit.tensorflow") and alias.asname
    }
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr == "fit")
    return bool(calls) and any(ast.unparse(node) in calls for node in attributes)


def trains_with_tensorflow(command: list[str]) -> bool:
    """Return false also for a PyTorch script that reads files with TensorFlow, or runs Keras on PyTorch."""
    names = names_in(command)
    if "torch" in names or not names & _TENSORFLOW:
        return False
    words = _words_in_project(command)
    if words & _TRAINS_WITH_TENSORFLOW:
        return True
    backend = "torch" if {"'KERAS_BACKEND'", "'torch'"} <= words else _keras_backend()
    return not (words & _SIGNS_OF_PYTORCH or ("keras" in names and backend == "torch"))


def keras_config() -> str:
    return os.path.join(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"), "keras.json")


def _words_in_project(command: list[str]) -> set[str]:
    """Return the imports, attributes and quoted texts in the script and in its own modules."""
    words = set[str]()
    for node in project_nodes(command):
        for name in imported_by(node):
            words |= {name, name.partition(".")[0]}
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            words.add(ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(repr(node.value))
    return words


def _keras_backend() -> object:
    if backend := os.environ.get("KERAS_BACKEND"):
        return backend
    with suppress(OSError, ValueError, AttributeError), open(keras_config(), "rb") as file:
        return json.load(file).get("backend")
    return None
