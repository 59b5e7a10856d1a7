"""Turns the controller's reports and typed failures into sentences."""

import signal
import time
from collections.abc import Iterator
from pathlib import Path

from reknit import units
from reknit.agent import protocol
from reknit.agent.controller import failures, reports
from reknit.agent.controller.failures import Failure
from reknit.agent.controller.restart_policy import RestartDecision
from reknit.agent.health.aborts import is_collective_timeout, reason_for_abort
from reknit.agent.health.stack_analysis import Diagnosis, Frame
from reknit.agent.health.watchdog import Stall
from reknit.agent.output.host_messages import UNSAFE_SETTINGS, HostMessages
from reknit.agent.output.progress_line import ProgressLine
from reknit.agent.protocol import Say
from reknit.agent.spec import WorkerSpec
from reknit.errors import EXIT_PREEMPTED
from reknit.events import types
from reknit.ipc.messages import Raised
from reknit.net.deadline import Wait
from reknit.storage import is_bucket
from reknit.text import printable

Output = protocol.Command | types.Event
"""A command is for the screen, and an event for the log. `Noted` goes to both."""

_LONGEST_CAUSE = 300
_DEEPEST_STACK = 14


class Messages:
    def __init__(self, spec: WorkerSpec, log_dir: Path) -> None:
        self._spec = spec
        self._job, self._nodes, self._ranks = spec.job, spec.nodes, spec.ranks
        self._log_dir = log_dir
        self._progress = ProgressLine()
        self._hosts = HostMessages(spec.nodes)
        self._first_run: str | None = None
        self._slow_save = 0.0

    def job_started(self) -> types.JobStarted:
        nodes, ranks = self._nodes, self._ranks
        host, names = (
            self._spec.host_name(nodes.own_id),
            self._hosts.names(),
        )
        return types.JobStarted(self._job.command, ranks.world_size, host, nodes.size, str(ranks), names)

    def line_of(self, note: types.Noted) -> Say:
        text = f"{self._ranks.name(note.rank)}: {note.text}" if note.rank else note.text
        return Say(f"warning: {text}" if note.is_warning else text)

    def render(self, report: reports.Report | types.Event) -> Iterator[Output]:
        grace, task = units.duration(self._job.grace), self._nodes.task
        match report:
            case types.Event():
                yield from self._render_event(report)
            case reports.Notice():
                yield from self._render_notice(report)
            case Wait():
                yield from (Say(str(report)), types.Waiting(str(report)))
            case reports.AllJoined(nodes, disks, absent):
                here = f"{nodes} of {nodes + absent} hosts are" if absent else f"All {nodes} hosts are"
                yield Say(f"{here} here{self._sharing(disks)}." if nodes > 1 else "Only this host is here.")
            case reports.HostsChanged():
                self._ranks = report.ranks
                yield from self._hosts.render(report)
            case (
                reports.HostLeftOut() | reports.HostCleared() | reports.HostUnfit() | reports.ChangingHosts()
            ):
                yield from self._hosts.render(report)
            case reports.DisksReconciled(empty):
                for node in empty:
                    yield types.Noted(
                        f"{node} has no checkpoint of its own, and restores from its peers. "
                        "To start afresh, stop the job and delete its --dir on every host, or give another."
                    )
            case reports.RepairFailed(node, problem):
                yield _warning(f"Some older packs may lack a copy on host {task(node).position}. {problem}")
            case reports.Repaired(packs, nbytes):
                copied = f"Copied {units.count(packs, 'pack')} ({units.size(nbytes)}) between hosts"
                yield types.Noted(f"{copied}, to bring the number of copies back up.")
            case reports.AwaitingDrain(step):
                yield Say(f"Waiting for step {step} to reach {self._job.dir}.")
            case reports.LeftUndrained(step, drained):
                lacks = "may lack some checkpoints" if step in (None, drained) else f"lacks step {step}"
                has = "" if drained is None else f", and its newest is step {drained}"
                yield _warning(
                    f"{self._job.dir} {lacks}{has}. The local tier has the rest, and a launch on the "
                    "same hosts with the same --local-dir goes on from there."
                )
            case reports.WorkersStarted(_, pids, is_warm):
                listed = ", ".join(f"{self._ranks.name(rank)} is pid {pid}" for rank, pid in pids.items())
                yield Say(f"{'Started warm' if is_warm else 'Started'}: {listed}.")
            case reports.StepReached(step):
                yield protocol.ShowProgress(self._progress.at(step))
            case reports.Straggling(rank, share):
                yield _warning(f"Rank {rank} is a straggler: the others wait for it {share:.0%} of the time.")
            case reports.Slow(failures.Stalled(stall, diagnosis)):
                problem = _stall_text(stall).capitalize()
                yield Say(f"{problem}. Every rank's stack:\n{_stacks_text(diagnosis)}")
                yield _warning(f"{problem}. {verdict(diagnosis)}.")
            case reports.Draining():
                yield from self._render_signal(report)
            case reports.Drained(step, is_preempted):
                yield types.Noted(f"{'Preempted. ' if is_preempted else ''}Step {step} is committed.")
            case reports.GivingGrace(ranks, after_worker_failure):
                giving = f"Giving {units.ranks(ranks)} up to {grace} to stop."
                yield Say(f"A worker has failed. {giving}" if after_worker_failure else giving)
            case reports.GraceOver(ranks):
                yield _warning(f"The grace period is over (--grace). Killing {units.ranks(ranks)}.")
            case reports.Unkillable(ranks):
                late = units.ranks(ranks)
                yield _warning(f"SIGKILL did not end {late}. A driver or a mount may be stuck. Going on.")
            case reports.FailureSeen(failure, restarts_used):
                failed = self.record_of(failure)
                if restarts_used:
                    yield from _detail_of(failed)
                yield from (failed, Say(f"{str(failed).rstrip('.')}."))
                if restarts_used:
                    yield Say(f"Restarting ({restarts_used} of {self._job.max_restarts}).")
            case reports.FailureInherited(failure, seconds_ago):
                failed = self.record_of(failure)
                failed.time = time.time() - seconds_ago
                yield failed
            case reports.GoingOn(failure):
                yield Say(f"Going on after this: {self.record_of(failure)}.")
            case reports.NodesPreempted(nodes):
                hosts = ", ".join(str(task(node)) for node in nodes)
                yield types.Noted(
                    f"Preempted: {hosts}.{self._saved()} Run the same command there, or on a replacement."
                )
            case reports.AuxiliaryFailed(failure, is_restarted):
                failed = self.record_of(failure)
                sequel = (
                    "Replacing it while training goes on" if is_restarted else "Training goes on without it"
                )
                yield from (*_detail_of(failed), _warning(f"{str(failed).rstrip('.')}. {sequel}."))
            case reports.AuxiliaryNodeLeft(node, ranks, loss):
                why = self._cause_of(Failure(loss, node)) if loss else f"{task(node)} was preempted"
                yield _warning(f"{why}. Training goes on without {self._ranks.names(ranks)}.")
            case reports.EvaluatorSilent(seconds, is_ended):
                waited, sequel = units.duration(seconds), "Ending it" if is_ended else "It is still computing"
                yield _warning(f"The evaluator gave no score in {waited} (--stall-timeout). {sequel}.")
            case reports.JobOver():
                yield from self._render_end(report)
            case reports.FollowerSignalled(number):
                yield Say(f"Got {signal.Signals(number).name}. Stopping.")
            case reports.FollowerGaveUp(why, failure, status):
                no_restart = f"Failed, with no restart left of {self._job.max_restarts} (--max-restarts)."
                if why is RestartDecision.WOULD_BEGIN_ANEW:
                    no_restart = f"Failed. {self._why_anew()}"
                yield Say(str(why) if isinstance(why, Wait) else no_restart, status != EXIT_PREEMPTED)
                if failure:
                    yield Say(f"First cause: {self.record_of(failure)}", status != EXIT_PREEMPTED)

    def record_of(self, failure: Failure) -> types.Failed:
        reason, rank, detail = failure.reason, failure.rank, ""
        if isinstance(reason, failures.Stalled):
            detail = _stacks_text(reason.diagnosis)
        elif isinstance(reason, Raised) and not reason.is_ours:
            detail = reason.traceback
        cause = self._cause_of(failure)
        if early := failure.finished_early:
            cause = f"{cause.rstrip('.')}. {units.ranks(early).capitalize()} had already exited with status 0"
        return types.Failed(
            host=self._spec.host_name(failure.node),
            step=failure.step,
            cause=cause,
            process=None if rank is None else self._ranks.name(rank),
            host_index=self._nodes.ids.index(failure.node),
            detail=detail,
            stalled_for=failure.unnoticed_for,
            lost_host=isinstance(reason, failures.NodeLost | failures.LeaderFroze | failures.AddressChanged),
            rank=rank,
        )

    def _cause_of(self, failure: Failure) -> str:
        match failure.reason:
            case Raised(is_ours=True, message=message):
                return message
            case Raised(kind=kind, message=message):
                whole = f"{kind}: {message}" if message else kind
                return whole.strip().partition("\n")[0][:_LONGEST_CAUSE]
            case protocol.Exited() as exited:
                return _exit_text(exited)
            case failures.Suspended(seconds):
                return f"stopped by a signal for {units.duration(round(seconds))}"
            case failures.Stalled(stall, diagnosis):
                stalled = "stalled:" if stall.phase and not stall.phase.is_watched else "stalled, with"
                return f"{stalled} {_stall_text(stall)}. {verdict(diagnosis)}"
            case failures.Hung(seconds):
                return (
                    f"stalled, with no progress for {units.duration(round(seconds))}. Its log has its stack"
                )
            case failures.NodeLost(why):
                return f"{self._nodes.task(failure.node)} was lost: {why}"
            case failures.LeaderFroze(seconds):
                return f"{self._nodes.me} was lost: it stood still for {units.duration(seconds)}"
            case failures.AddressChanged(ip):
                return f"{self._nodes.task(failure.node)} came back as {ip}, which the chief does not know"
        raise AssertionError(failure)

    def _render_event(self, event: types.Event) -> Iterator[Output]:
        self._progress.note(event)
        if isinstance(event, types.Entered):
            self._first_run = self._first_run or event.directory
        match event:
            case types.Entered(rank=0, directory=directory):
                if self._ranks.evaluator and directory != self._first_run:
                    yield _warning(
                        f"The evaluator follows the script's first run, and will not score {directory}."
                    )
                if self._job.dir not in (None, directory):
                    yield _warning(
                        f"The script saves to {directory}, not to --dir. Events stay in {self._job.dir}."
                    )
            case types.Committed() if event.seconds > max(self._job.real_grace, 2 * self._slow_save):
                self._slow_save = event.seconds
                yield _warning(self._outlasts_grace(event))
            case types.Scored():
                yield Say(f"Step {event.step} scores {units.metrics(event.metrics)}.")
            case types.Recovered():
                yield Say(
                    f"Recovered in {event.seconds:.2f} s, from the failure to the end of the next step."
                )
        yield event

    def _outlasts_grace(self, save: types.Committed) -> str:
        job = self._job
        if job.platform_grace < job.grace:
            limit, remedy = "this platform gives a preempted host", "Save more often, or to faster storage"
        else:
            limit, remedy = "--grace allows", "Raise it if the platform gives more time, or save more often"
        return (
            f"Saving step {save.step} took {units.duration(save.seconds)}, and {limit} "
            f"{units.duration(job.real_grace)}. A preemption would lose the steps since the last save. "
            f"{remedy}."
        )

    def _render_notice(self, notice: reports.Notice) -> Iterator[Output]:
        match notice:
            case reports.Notice.AWAITING_REPAIRS:
                yield Say("Waiting for the hosts to check their copies.")
            case reports.Notice.OTHER_SEED:
                yield Say("The script sets no seed, so it starts again with the one that its run began with.")
            case reports.Notice.WENT_COLD:
                yield Say("The script's imports differ from the standby's. From now on it starts cold.")
            case reports.Notice.AWAITING_EVALUATOR:
                yield Say("Waiting for the evaluator to score the last checkpoint.")
            case reports.Notice.EVALUATOR_LOST:
                yield _warning("The evaluator's host was lost before it scored the last checkpoint.")
            case reports.Notice.ENDED_ELSEWHERE:
                yield Say("The other hosts have ended the job, while these were cut off from them.")
            case reports.Notice.MEETING_AGAIN:
                yield Say("The job has gone on with other hosts. These start over, to join it.")
            case reports.Notice.SUPERSEDED:
                taken = f"Another agent has taken the place of {self._nodes.me}"
                yield Say(f"{taken}, and has the job now. This one stops.", explains_failure=True)

    def _render_signal(self, draining: reports.Draining) -> Iterator[Output]:
        name, index = signal.Signals(draining.signal).name, self._nodes.ids.index(draining.node)
        yield types.Preempted(self._spec.host_name(draining.node), index, draining.step, name)
        who = f"Host {index} got" if self._nodes.hosts else "Got"
        action = "Saving and stopping" if draining.is_saving else "Stopping"
        hint = " Press Ctrl-C again to stop at once." if draining.signal == signal.SIGINT else ""
        grace = self._job.grace_after(draining.signal)
        yield types.Noted(f"{who} {name}. {action}, within {units.duration(grace)}.{hint}")

    def _render_end(self, over: reports.JobOver) -> Iterator[Output]:
        cause, has_failed = over.failure or over.earlier_failure, over.ending == "failed"
        failed, why = cause and self.record_of(cause), self._why_no_restart(over)
        if failed and over.failure:
            yield from (failed, *_detail_of(failed))
        yield types.JobEnded(over.ending, f"{why} {failed or ''}".strip(), over.lost_steps)
        lost = units.steps_lost(over.lost_steps) if over.lost_steps else ""
        saved = (
            f"{self._saved()} {lost}." if lost and not failed else self._saved()
        )  # It belongs in the last line.
        if isinstance(over.why, Wait | reports.UnsafeSetting | str):
            yield Say(why, has_failed)
        if isinstance(over.why, RestartDecision):
            where = "its host's log directory" if self._nodes.hosts else self._log_dir
            yield Say(f"Failed. {why}{saved} Each rank's output is in {where}.", has_failed)
        elif over.ending in ("preempted", "interrupted"):
            yield Say(f"{over.ending.capitalize()}.{saved} Run the same command to go on.")
        else:
            after = (
                f" after {units.count(over.restarts, 'restart')}" if over.restarts and not has_failed else ""
            )
            yield Say(f"{over.ending.capitalize()}{after}.{saved}", has_failed)
        if failed:
            yield Say(f"First cause: {failed} ({lost})" if lost else f"First cause: {failed}", has_failed)

    def _why_no_restart(self, over: reports.JobOver) -> str:
        match over.why:
            case RestartDecision.UNRECOVERABLE:
                return "A restart would not help."
            case RestartDecision.SAME_EXCEPTION if over.failure and over.failure.step is None:
                return "The same exception came twice in start-up."
            case RestartDecision.SAME_EXCEPTION:
                return "The same exception came twice at the same step."
            case RestartDecision.NO_RESTART_LEFT if self._job.max_restarts:
                return f"It used up {units.count(self._job.max_restarts, 'restart')} (--max-restarts)."
            case RestartDecision.WOULD_BEGIN_ANEW:
                return self._why_anew()
            case RestartDecision.NO_RESTART_LEFT:
                return "Restarts are off."
            case reports.UnsafeSetting():
                return UNSAFE_SETTINGS[over.why]
        return str(over.why or "")

    def _why_anew(self) -> str:
        return (
            "The script had not imported reknit, so a restart would begin anew. "
            f"Add {self._job.missing_line}, or pass --max-restarts."
        )

    def _sharing(self, disks: int) -> str:
        copies = min(self._job.replicas, disks)
        if self._job.local_dir:
            return f". Each pack is kept on {copies} of {units.count(disks, 'local disk')}, and then in --dir"
        if disks > 1:
            return f". The directory is not shared, so each pack is kept on {copies} of their {disks} disks"
        if not self._job.dir:
            return ""
        return f", and share {self._job.dir if is_bucket(self._job.dir) else 'the directory'}"

    def _saved(self) -> str:
        step = self._progress.durable_step
        return "" if step is None else f" The last durable checkpoint is step {step}."


def verdict(diagnosis: Diagnosis) -> str:
    if not diagnosis.suspects:
        return "No rank stands out: compare their stacks"
    frame = diagnosis.place
    place = f"{frame.file}:{frame.line} in {frame.function}" if frame else "an unknown place"
    if len(diagnosis.stacks) == 1:
        return f"It is at {place}"
    return f"The others wait for {units.ranks(diagnosis.suspects)}, at {place}"


def _warning(text: str) -> types.Noted:
    return types.Noted(printable(text), is_warning=True)


def _detail_of(failed: types.Failed) -> Iterator[Output]:
    if failed.detail:
        yield protocol.Print(f"{failed.detail.rstrip()}\n")


def _exit_text(exited: protocol.Exited) -> str:
    if exited.status >= 0:
        lines = exited.stderr_tail.strip().splitlines()
        said = f" after saying: {lines[-1][:_LONGEST_CAUSE]}" if lines else ""
        return f"exited with status {exited.status}{said}"
    name = next((each.name for each in signal.Signals if each == -exited.status), f"signal {-exited.status}")
    if exited.out_of_memory:
        return f"killed by {name}, most likely for lack of memory: the kernel counted an out-of-memory kill"
    if exited.status == -signal.SIGABRT and (reason := reason_for_abort(exited.stderr_tail)):
        if is_collective_timeout(reason):
            return (
                f"it waited too long for another rank, whose stack is in its log: {reason[:_LONGEST_CAUSE]}"
            )
        return f"killed by {name} after saying: {reason[:_LONGEST_CAUSE]}"
    return f"killed by {name}"


def _stall_text(stall: Stall) -> str:
    if stall.phase and stall.phase.is_watched:
        what = f"no progress in {stall.phase.name}"
    elif stall.phase:
        what = f"the phase {stall.phase.name!r} has run"
    else:
        what = "no step" if stall.has_stepped else "no progress in start-up"
    return f"{what} for {units.duration(round(stall.seconds))}"


def _stacks_text(diagnosis: Diagnosis) -> str:
    alike: dict[tuple[int | None, tuple[Frame, ...]], list[int]] = {}
    for rank, frames in diagnosis.stacks.items():
        alike.setdefault((diagnosis.steps[rank], tuple(frames)), []).append(rank)
    blocks = []
    for (step, same), ranks in alike.items():
        lines = [f'File "{file}", line {line}, in {function}' for file, line, function in reversed(same)]
        if len(lines) > _DEEPEST_STACK:
            lines[_DEEPEST_STACK // 2 : -_DEEPEST_STACK // 2] = ["..."]
        who, where = units.ranks(ranks).capitalize(), "starting" if step is None else f"at step {step}"
        blocks.append(f"{who}, {where} (most recent call last):{units.bullets(lines or ['gave no stack'])}")
    return "\n".join(blocks)
