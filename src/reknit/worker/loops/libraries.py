"""Says which attributes of a library's object may be training state, such as an environment's."""

import datetime
import itertools
import logging
import re
import sys
from collections import UserDict, UserList
from collections.abc import Callable, Container
from typing import Any

from reknit.worker.loops import contents
from reknit.worker.loops.process_objects import is_of_a_process

# reknit saves the frameworks' state in other ways, and the rest are tables, caches and storage clients.
_CLOSED = re.compile(
    "reknit|torch|torchdata|tensorflow|keras|tf_keras|accelerate|(pytorch_)?lightning(_fabric)?|deepspeed"
    "|transformers|tokenizers|trl|peft|datasets|evaluate|huggingface_hub|webdataset|numpy|pandas|pyarrow"
    "|polars|PIL|h5py|omegaconf|hydra|ray|boto3|botocore|google|azure|fsspec|requests|httpx|urllib3|_?pytest"
)
_OPEN = "collections.User", "peft.tuners.adalora."
"""AdaLoRA keeps the importance of each rank, which no `state_dict` has."""
_DEEPEST = 8
_NAMED = logging.Logger, datetime.date, datetime.timedelta
_SETTINGS = int, float, bool, str


def is_open(kind: type) -> bool:
    """Return whether the objects in an instance of a library's class are looked into."""
    package = str(kind.__module__).partition(".")[0]
    is_named = f"{kind.__module__}.{kind.__name__}".startswith(_OPEN)
    return is_named or not (_CLOSED.fullmatch(package) or package in sys.stdlib_module_names)


def attributes_to_keep(
    value: Any, attributes: dict[str, Any], assigned: Container[str], is_generator: Callable[[Any], bool]
) -> dict[str, Any]:
    if is_of_a_process(value):
        return {}
    data = {name: each for name, each in attributes.items() if contents.survey(each, ()).is_data}
    settings = {
        name: each
        for name, each in data.items()
        if type(each) in _SETTINGS and name in assigned and name[0] != "_"
    }
    generators = {name: each for name, each in attributes.items() if is_generator(each)}
    if isinstance(value, UserDict | UserList):  # Their items are the script's.
        return attributes
    if len(data) == len(attributes) or (is_open(type(value)) and not holds_a_resource(attributes)):
        found = attributes
    else:
        found = data | generators if generators else {}
    return settings | {name: each for name, each in found.items() if _may_be_state(name, each)}


def holds_a_resource(attributes: dict[str, Any]) -> bool:
    """Return whether they have a lock, a file or a connection, so that their counts are this process's."""
    return any(is_of_a_process(each) and not isinstance(each, _NAMED) for each in attributes.values())


def _may_be_state(name: str, value: Any) -> bool:
    """Text may be a credential, and a private flag may say that this process has set something up."""
    return not (_has_text(value, _DEEPEST) or (name[0] == "_" and type(value) is bool))


def _has_text(value: Any, depth: int) -> bool:
    if not (depth and issubclass(type(value), contents.CONTAINERS)):
        return issubclass(type(value), str | bytes)
    items = itertools.islice(value.values() if isinstance(value, dict) else value, contents.MOST_ELEMENTS)
    return any(_has_text(each, depth - 1) for each in items)
