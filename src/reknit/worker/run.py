"""`Run`: a training loop that can be interrupted anywhere."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import TracebackType
from typing import Any, NamedTuple, Self

from reknit.arguments import parse_duration, parse_interval, whole_step
from reknit.checkpoint.catalog import Step
from reknit.checkpoint.engine import Engine
from reknit.checkpoint.retention import Keep
from reknit.checkpoint.selection import Patterns, Selection
from reknit.cluster.assignment import current_assignment
from reknit.cluster.discovery import is_evaluator
from reknit.cluster.group import Topic
from reknit.errors import EXIT_DONE, EXIT_PREEMPTED, ConfigError, ReknitError
from reknit.events import types
from reknit.state.inventory import Backlog, State
from reknit.state.scalars import finite_metrics, read_later
from reknit.storage import DEFAULT_TIMEOUT, Location
from reknit.worker.ballot import NOTHING, Ballot, Wishes
from reknit.worker.entry import WarmStart, enter
from reknit.worker.evaluation import Evaluate, score_checkpoints
from reknit.worker.outlet import Outlet
from reknit.worker.reporter import Reporter
from reknit.worker.saves import Saves
from reknit.worker.signals import catching_preemption
from reknit.worker.timekeeper import Timekeeper

log = logging.getLogger("reknit")

_LEAVE: Topic[tuple[bool, Wishes], tuple[bool, Wishes]] = Topic(tuple[bool, Wishes], tuple[bool, Wishes])


class _Live(NamedTuple):
    """What exists only inside the `with`."""

    outlet: Outlet
    clock: Timekeeper
    saves: Saves
    ballot: Ballot
    reporter: Reporter


class Run:
    """Restores `state` on entry, saves it as steps go by, and commits it before a preemption.

    `save_every` is a number of steps, a duration such as "5m", or None. `init_from` is another run to
    start from while this one has no checkpoint: `init_step`, `only`, `skip` and `rename` choose what.
    In a job's evaluator, entering scores each checkpoint with `evaluate` and then exits.
    `timeout` bounds each wait for storage or for another rank.
    """

    def __init__(
        self,
        state: State,
        *,
        directory: Location | None = None,
        save_every: int | str | None = "5m",
        keep: int | Keep | None = 3,
        init_from: Location | None = None,
        init_step: Step = "latest",
        only: Patterns | None = None,
        skip: Patterns = (),
        rename: Mapping[str, str] | None = None,
        evaluate: Evaluate | None = None,
        timeout: float | str = DEFAULT_TIMEOUT,
    ) -> None:
        if directory is None and (assignment := current_assignment()):
            directory = assignment.directory
        if directory is None:
            raise ConfigError(
                "Run has no directory. Start with `reknit run --dir DIR`, or pass directory=DIR."
            )
        selection = Selection(only, skip, rename)
        if init_from is None and not (selection.is_everything and init_step == "latest"):
            raise ConfigError(
                "`init_step`, `only`, `skip` and `rename` choose from `init_from`, which is not given."
            )
        self._every = (None, None) if save_every is None else parse_interval(save_every, "save_every")
        self._engine = Engine(directory, keep, timeout, global_generators=True)
        self._warm_start = None if init_from is None else WarmStart(init_from, init_step, selection)
        self._state = state
        self._evaluate = evaluate
        self._backlogs: list[Backlog] = []
        self._step = 0
        self._stopped = False
        self._is_mid_step = False
        self._is_signalled = False
        self._is_preempted = False
        self._inside: _Live | None = None
        self._cleanup: ExitStack | None = None

    @property
    def step(self) -> int:
        """How many steps the state has been through."""
        return self._step

    @property
    def stopped(self) -> bool:
        """Whether `stop` has taken effect, in this launch or an earlier one."""
        return self._stopped

    @property
    def is_chief(self) -> bool:
        return self._engine.group.is_chief

    def steps(self, total: int) -> Iterator[int]:
        """Yield each step that is left of `total`, and save after the last."""
        clock = self._live.clock
        clock.total = total = whole_step(total)
        while self._step < total and not self._stopped:
            self._is_mid_step = True
            yield self._step
            self._finish_step(is_last=self._step + 1 == total)

    def advance(self) -> bool:
        """Count one finished step, for a loop that is not `steps`. Returns whether to go on."""
        if self._is_mid_step:
            raise ConfigError(
                "`advance` was called in an unfinished step of `steps`, which counts for itself."
            )
        if not self._stopped:
            self._finish_step(is_last=False)
        return not self._stopped

    def save(self, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Have all ranks save when this step ends, or if they are ahead of this rank, just after."""
        self._live.ballot.wish(Wishes(save=True, metrics=finite_metrics(metrics)))

    def stop(self) -> None:
        """Like `save`, and then end the run for good."""
        self._live.ballot.wish(Wishes(stop=True))

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record numbers, or tensors of one number, at this step."""
        given = {**metrics, **named} if metrics else named
        self._live.reporter.log(
            self._step, {str(name): read_later(name, value) for name, value in given.items()}
        )

    @contextmanager
    def phase(self, name: str, *, timeout: float | str | None = None) -> Iterator[None]:
        """A stretch without steps. It counts as a stall after `timeout`, or with none, never."""
        seconds = None if timeout is None else parse_duration(timeout, "A phase's timeout")
        clock = self._live.clock
        with nullcontext() if clock.phases else self._engine.group.excused(), clock.phase(str(name), seconds):
            yield

    def __enter__(self) -> Self:
        if self._cleanup:
            raise ConfigError("A Run can be entered once. Make a new one.")
        if is_evaluator():
            score_checkpoints(self._engine, self._state, self._evaluate)
            raise SystemExit(EXIT_DONE)
        engine, group = self._engine, self._engine.group
        with ExitStack() as cleanup:
            cleanup.enter_context(catching_preemption(self._note_signal))
            outlet = Outlet(engine.store.location, group.rank, group.size)
            cleanup.push(lambda kind, error, traceback: self._say_goodbye(outlet, error))
            cleanup.callback(engine.release)
            outlet.send(types.Entered(engine.store.location))
            clock, started = Timekeeper(outlet), time.monotonic()
            saves = Saves(engine, self._state, outlet, clock)
            found, self._backlogs = enter(engine, self._state, self._warm_start, outlet, clock)
            if found:
                self._step, self._stopped = found.commit.step, found.notes.stopped
                saves.durable = self._step, found.time
            clock.resume(self._step)
            outlet.send(types.Resumed(self._step if found else None, time.monotonic() - started))
            ballot = Ballot(group.branch("ballot"), self._step, self._every[1], engine.store.timeout)
            cleanup.callback(ballot.close)
            reporter = Reporter(outlet, clock, has_peers=group.size > 1)
            cleanup.callback(reporter.close)
            self._inside = _Live(outlet, clock, saves, ballot, reporter)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        assert self._cleanup
        live, self._inside = self._live, None
        if error is None or (isinstance(error, SystemExit) and not error.code):
            with self._cleanup:
                self._leave(live)
            return
        try:
            with suppress(ReknitError):  # The script's own error is the one to raise.
                live.saves.settle(hurry=True)
        finally:
            self._cleanup.__exit__(kind, error, traceback)

    @property
    def _live(self) -> _Live:
        if self._inside is None:
            raise ConfigError("This call belongs inside `with reknit.Run(...) as run:`.")
        return self._inside

    def _finish_step(self, *, is_last: bool) -> None:
        _, clock, saves, ballot, _ = self._live
        for backlog in self._backlogs:  # Recovery ends with the first step, so that one must have run.
            if clock.steps_taken:
                backlog.throttle()
            else:
                backlog.drain()
        self._is_mid_step = False
        self._step += 1
        clock.finish_step()
        if saves.fatal:
            raise saves.fatal
        if self._is_signalled:
            self._is_signalled = False
            ballot.wish(Wishes(preempt=True))
        wishes = ballot.arrive(self._step)
        if is_last:
            wishes |= Wishes(save=True)
        elif self._every[0] and self._step % self._every[0] == 0:
            wishes |= Wishes(periodic=True)
        if wishes is not NOTHING and wishes:
            self._act(wishes)

    def _act(self, wishes: Wishes) -> None:
        self._drain()
        self._live.saves.save(self._step, wishes)
        self._stopped = wishes.stop
        if wishes.preempt:
            self._live.saves.finish(self._step)
            self._is_preempted = True
            raise SystemExit(EXIT_PREEMPTED)

    def _leave(self, live: _Live) -> None:
        """Serve the wishes that came too late for a step boundary."""

        def combine(reports: list[tuple[bool, Wishes]]) -> tuple[bool, Wishes]:
            return any(mid for mid, _ in reports), Wishes.merged(each for _, each in reports)

        self._drain()
        is_mid_step, wishes = live.saves.turns.agree(
            _LEAVE,
            f"leave the run at step {self._step}",
            lambda: (self._is_mid_step, live.ballot.unserved()),
            combine,
            self._engine.store.timeout,
        )
        if (wishes.save or wishes.stop) and not is_mid_step:
            self._stopped |= wishes.stop
            live.saves.save(self._step, wishes | Wishes(stop=self._stopped))
        elif (wishes.save or wishes.stop) and self.is_chief:
            log.warning(
                "`break` left step %d unfinished, so it was not saved. After `run.save` or `run.stop`, "
                "let the step reach its end.",
                self._step,
            )
        live.saves.finish(self._step)

    def _drain(self) -> None:
        """Wait for the steps that are scheduled, under the watchdog's eye."""
        for backlog in self._backlogs:
            backlog.drain()

    def _say_goodbye(self, outlet: Outlet, error: BaseException | None) -> None:
        if self._is_preempted:
            outlet.note(f"Preempted. Step {self._step} is committed.")
            outlet.end(self._step, "preempted", "")
        elif error is None:
            outlet.end(self._step, "stopped" if self._stopped else "done", "")
        else:
            ending: types.Ending = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            outlet.end(self._step, ending, f"{type(error).__name__}: {error}")

    def _note_signal(self) -> None:
        self._is_signalled = True
