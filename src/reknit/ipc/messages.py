"""The typed messages between a worker and its agent, beside the events of the log."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import msgspec

from reknit.events.types import AnyEvent, Event
from reknit.ipc import runtime_dir
from reknit.ipc.runtime_dir import Tag
from reknit.threads import spawn


class UsesRun(Event, tag=Tag.USES_RUN.value):
    """The script is going to enter `Run`, so a hang in its start-up is a stall."""


class ImportsReknit(Event, tag=Tag.IMPORTS_REKNIT.value):
    """The script has imported reknit, so it expects to be restarted."""


class Imported(Event, tag=Tag.IMPORTED.value):
    """The script imports a framework, with this environment and path."""

    module: str
    changes: dict[str, str | None]
    path: list[str]
    cwd: str


class Raised(Event, tag=Tag.RAISED.value, kw_only=True):
    """The script ended in an exception."""

    kind: str
    message: str
    place: str = ""
    traceback: str = ""
    is_ours: bool = False
    is_peer_lost: bool = False
    is_interrupt: bool = False
    final_status: int | None = None
    """The job's exit status, if no restart could help."""
    step: int = 0


class OtherSeed(Event, tag=True):
    """The directory's run began with this seed, and the script has drawn from the job's."""

    seed: str


class WentCold(Event, tag=Tag.WENT_COLD.value):
    """A fork found another environment than its standby's, and gave up."""


class Ready(Event, tag=Tag.READY.value):
    """A standby has done its imports."""


class Forked(Event, tag=Tag.FORKED.value):
    pid: int


class Durable(Event, tag="durable"):
    """A process has committed that step, or restored it."""

    directory: str
    """As `WorkerContext.key_of` names it."""
    step: int


class RunsLeft(Event, tag="runs_left"):
    """The script has left so many runs in that directory without an error."""

    directory: str
    count: int


class Rescuable(Event, tag="rescuable"):
    """After another rank's failure, this one needs up to so many seconds to keep its live state."""

    seconds: float


class Evaluating(Event, tag="evaluating"):
    """The evaluator has taken up that step, or with none, waits for the next checkpoint."""

    step: int | None


ForController = (
    AnyEvent
    | UsesRun
    | ImportsReknit
    | Raised
    | WentCold
    | OtherSeed
    | Durable
    | RunsLeft
    | Rescuable
    | Evaluating
)
REPORTS = msgspec.json.Decoder(ForController | Imported | Ready | Forked)


class TrainingOver(msgspec.Struct, tag=True):
    """Tells the evaluator to score what is left, and end."""


class WorkersLost(msgspec.Struct, tag=True):
    """Tells the chief of an asynchronous job the addresses of the workers whose hosts are gone."""

    addresses: set[tuple[str, int]]


class Rescue(msgspec.Struct, tag=True):
    """Tells a `Rescuable` worker to keep its live state for the restart, and then to end at once."""


WorkerCommand = TrainingOver | WorkersLost | Rescue
C = TypeVar("C", bound=WorkerCommand)


def send_report(event: Event) -> None:
    """Send an event to the agent, if there is one."""
    if runtime_dir.current_runtime_dir():
        runtime_dir.write_report(msgspec.json.encode(event))


def on_command(kind: type[C], handle: Callable[[C], object]) -> None:
    """Call `handle` for each command of that kind from the agent, starting with the last one so far."""
    _listener().subscribe(kind, handle)


class _Listener:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handlers: list[tuple[type, Callable[..., object]]] = []
        self._latest: dict[type, WorkerCommand] = {}
        spawn("reading the agent's commands", self._read)

    def subscribe(self, kind: type, handle: Callable[..., object]) -> None:
        with self._lock:
            self._handlers.append((kind, handle))
            if kind in self._latest:
                handle(self._latest[kind])

    def _read(self) -> None:
        with open(runtime_dir.files["commands"], "rb", closefd=False) as pipe:
            for line in pipe:
                command = msgspec.json.decode(line, type=WorkerCommand)
                with self._lock:
                    self._latest[type(command)] = command
                    for kind, handle in self._handlers:
                        if isinstance(command, kind):
                            handle(command)


_listener = functools.cache(_Listener)
