"""Recognizes the loggers, progress bars, timers and the like that each process makes anew."""

import functools
import itertools
import re
from typing import Any

from reknit.worker.loops import contents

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


@functools.lru_cache(1024)
def _is_of_a_process(kind: type) -> bool:
    bases = [each for each in kind.__mro__ if not each.__name__.startswith("Abstract")]
    return any(_OF_A_PROCESS.match(str(each.__module__)) for each in bases)
