"""Recognizes the loggers, progress bars, timers and the like that each process makes anew."""

import itertools
import queue
import re
import sys
import threading
import weakref
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops import contents
from reknit.worker.loops.class_cache import cached_by_class

_OF_A_PROCESS = re.compile(
    r"(_?(io|thread|threading|csv|queue|lsprof)|tempfile|time|timeit|datetime|cProfile|resource|logging"
    r"|concurrent|multiprocessing|subprocess|asyncio|contextlib|socket|sqlite3|psutil|loguru|structlog|tqdm"
    r"|rich|progressbar|fastprogress|matplotlib|plotly|wandb|mlflow|comet_ml|neptune|clearml|aim|tensorboardX?"
    r"|tensorflow\.python\.ops\.summary_ops_v2|torch\.(utils\.tensorboard|profiler|autograd\.profiler|cuda"
    r"|futures|distributed\.distributed_c10d|_C\._distributed_c10d))(\.|$)"
)
_SAMPLED = 100


def is_of_a_process(value: Any) -> bool:
    """Return whether it is such an object, or a container that has only those beside plain values."""
    others = [value]
    if type(value) in contents.CONTAINERS:
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLED)
        others = [each for each in items if not contents.survey(each, ()).is_data]
    kinds: list[type] = [type(each) for each in others]
    return bool(kinds) and all(map(_is_of_a_process, kinds))


def is_a_proxy(value: Any) -> bool:
    """Return whether it poses as another class, so that a look at it may load something or fail."""
    return _poses(type(value))


@cached_by_class
def _poses(kind: type) -> bool:
    # TensorFlow wraps a module's own dicts, and Accelerate a loader whose state is in the wrapper.
    if hasattr(kind, "_trackable_children") or str(kind.__module__).startswith("accelerate."):
        return False
    return kind in weakref.ProxyTypes or any("__class__" in vars(each) for each in kind.__mro__[:-1])


def shared_contents(value: Any) -> dict[Any, Any]:
    """Return, by its step, what a script keeps in a queue that no thread serves, or in a shared number."""
    if type(value) is getattr(sys.modules.get("multiprocessing.sharedctypes"), "Synchronized", None):
        return {("shared", "value"): value.value}
    is_a_queue = type(value) in (queue.Queue, queue.PriorityQueue, queue.LifoQueue)
    return {("attribute", "queue"): value.queue} if is_a_queue and not _has_own_threads() else {}


def _has_own_threads() -> bool:
    targets = (getattr(each, "_target", None) or type(each) for each in threading.enumerate())
    return any(is_own_module(getattr(each, "__module__", None)) for each in targets)


@cached_by_class
def _is_of_a_process(kind: type) -> bool:
    bases = [each for each in kind.__mro__ if not each.__name__.startswith("Abstract")]
    return any(_OF_A_PROCESS.match(str(each.__module__)) for each in bases)
