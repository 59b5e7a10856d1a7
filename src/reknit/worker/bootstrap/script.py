"""Reads from a script's source the few things that must be known before it runs.

CUDA reads its variable before any import can show which framework trains, and a start-up can hang before
it reaches `Run`.
"""

import ast
import json
import os
from collections.abc import Iterator
from contextlib import suppress

_WAYS_INTO_RUN = ".Run", "tensorflow.fit", "transformers.attach", "lightning.attach"
_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}
_TRAINS_WITH_TENSORFLOW = {"tf.distribute", "tensorflow.distribute", "reknit.tensorflow"}
_SIGNS_OF_PYTORCH = {
    *("accelerate", "composer", "deepspeed", "diffusers", "fastai", "ignite", "lightning"),
    *("lightning_fabric", "peft", "pytorch_lightning", "sentence_transformers", "timm", "trl"),
    *("torch", "torchaudio", "torchmetrics", "torchtune", "torchvision"),
    *("transformers.Trainer", "transformers.Seq2SeqTrainer", "'LOCAL_RANK'"),
}
_MOST_FILES = 200


def names_in(command: list[str]) -> set[str]:
    """Return the packages that the script imports, and the names that it takes from them."""
    names: set[str] = set()
    for node in (node for path in _entry_files(command) for node in _nodes(path)):
        names |= {name.partition(".")[0] for name in _imported(node)}
        is_candidate = isinstance(node, ast.Attribute) and node.attr in ("Run", "fit", "attach")
        if is_candidate and ast.unparse(node).endswith(_WAYS_INTO_RUN):
            names.add("Run")
    return names


def uses_run(command: list[str]) -> bool:
    return {"reknit", "Run"} <= names_in(command)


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
    root = "" if command[0] == "-m" else os.path.dirname(command[0])
    files, words = _entry_files(command), set[str]()
    for path in files:
        for node in _nodes(path):
            for name in _imported(node):
                words |= {name, name.partition(".")[0]}
                stem = os.path.join(
                    os.path.dirname(path) if getattr(node, "level", 0) else root, *name.split(".")
                )
                found = filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py"))
                files += [each for each in found if len(files) < _MOST_FILES and each not in files]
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


def _entry_files(command: list[str]) -> list[str]:
    if command[0] != "-m":
        return command[:1]
    stem = command[1].replace(".", "/")
    return [f"{stem}.py", f"{stem}/__main__.py"]


def _nodes(path: str) -> Iterator[ast.AST]:
    with suppress(OSError, SyntaxError, ValueError), open(path, "rb") as file:
        yield from ast.walk(ast.parse(file.read()))


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    names = [alias.name for alias in node.names]
    return [node.module, *names, *(f"{node.module}.{name}" for name in names)] if node.module else names
