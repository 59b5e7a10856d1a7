"""The `reknit run` command, which checks a job and then runs this host's agent."""

import os
import signal
import sys
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any

import typer

from reknit import units
from reknit.agent import preflight
from reknit.agent.main import run_agent
from reknit.agent.preflight import Finding
from reknit.agent.process.numa import bound_cores
from reknit.agent.spec import visible_gpus
from reknit.agent.transport.meeting import meet
from reknit.arguments import refuse
from reknit.cli.command_line import TORCHRUN, misplaced_flags
from reknit.cli.flags import flag_name, parse_flags, with_all_flags
from reknit.cli.jobs import node_list_of
from reknit.cli.options import STORAGE_TIMEOUT
from reknit.cluster.nodes import MeetingPoint, NodeList, is_placeholder, take_secret
from reknit.config.job import Job
from reknit.config.job_file import read_job_file
from reknit.config.restarts import job_to_run
from reknit.config.storage_variables import adopt_storage_variables
from reknit.config.torchrun import PLACEMENT, TORCHRUN_FLAGS, Translation, flags_from_variables, translate
from reknit.errors import EXIT_PREEMPTED, EXIT_UNAVAILABLE, ConfigError, PeerError, ReknitError, exit_status
from reknit.net.addresses import loopback_ip
from reknit.net.tasks import Cluster
from reknit.platforms.detect import (
    ClusterEnvironment,
    detect_environment,
    report_failure,
    without_train,
)
from reknit.platforms.packaging.bootstrap import PREEMPTION, is_on_vertex, platform_status
from reknit.platforms.spot import NoticeWatcher
from reknit.screen import say
from reknit.storage import is_bucket, note_proven
from reknit.storage.mounts import stale_mount_problem


class _Outage(ConfigError):
    """Storage did not answer the checks, so another try may pass them."""


@with_all_flags
def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="SCRIPT [ARGS]...", show_default=False)
    ] = None,
    *,
    context: typer.Context,
    is_module: Annotated[
        bool, typer.Option("--module", "-m", help="SCRIPT is a module, as in python -m.")
    ] = False,
    job_file: Annotated[
        Path | None, typer.Option("--job", metavar="FILE", help="A job file. Flags override it.")
    ] = None,
    **flags: str | bool | None,
) -> None:
    """Run this host's share of a job, and keep it running.

    It also takes the flags of torchrun, such as --nproc-per-node, --nnodes and --rdzv-endpoint.
    """
    for number in PREEMPTION:  # The agent replaces these handlers when it starts.
        signal.signal(number, lambda number, frame: sys.exit(platform_status(EXIT_PREEMPTED)))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The parent may have blocked them until now.
    try:
        collected = _collect_settings(job_file, flags, context.meta[TORCHRUN], command, is_module)
        raise typer.Exit(platform_status(_supervise(*collected)))
    except ReknitError as error:
        report_failure(str(error))
        if not isinstance(error, _Outage | PeerError):
            raise
        say(str(error))
        raise typer.Exit(platform_status(EXIT_UNAVAILABLE, exit_status(error))) from None


def _collect_settings(
    job_file: Path | None,
    flags: dict[str, str | bool | None],
    torchrun_flags: dict[str, str],
    command: list[str] | None,
    is_module: bool,
) -> tuple[ClusterEnvironment, MeetingPoint | None, list[str]]:
    """Return the settings from the file, the flags and the platform, where hosts meet, and every mistake."""
    is_module = is_module or "--module" in flags_from_variables(os.environ, {}) | torchrun_flags
    overridden = [name for name, value in flags.items() if value is not None]
    settings, problems = read_job_file(job_file, unused=overridden) if job_file else ({}, [])
    warnings: list[str] = []
    follows_dashes = command and sys.argv[-len(command) - 1] == "--"
    if command and (command[1:] or (job_file and not is_module)):  # Otherwise that word is what to run.
        command = without_train(command)
    # ML Engine adds its arguments, with `--job-dir`, to the end of the entry point.
    is_from_platform = is_on_vertex() and any(word.partition("=")[0] == "--job-dir" for word in command or ())
    if job_file and command and (follows_dashes or is_from_platform) and command[0].startswith("-"):
        settings["args"], command = [*settings.get("args", []), *command], None
    if command and command[0].startswith("-"):
        known = [flag_name(name) for name in (*flags, "job", "module")]
        hint = units.did_you_mean(command[0].partition("=")[0].replace("_", "-"), [*known, *TORCHRUN_FLAGS])
        raise ConfigError(f"`reknit run` has no option {command[0]}.{hint}")
    if command:
        settings |= {"script": None, "module": None, "args": command[1:]}
        flags["module" if is_module else "script"] = command[0]
    overrides, mistakes = parse_flags(flags)
    torchrun = _translate(torchrun_flags, settings, overrides)
    if command:
        given = [*settings, *overrides, *torchrun.settings, *torchrun_flags]
        warnings += misplaced_flags(command[1:], None if is_module else command[0], given)
    if torchrun.options.no_python and is_module:
        problems.append("--no-python runs a program, and --module a module of Python. Remove one of them.")
    environment = detect_environment(
        settings | torchrun.settings | overrides | {"torchrun": torchrun.options}
    )
    return (
        replace(environment, warnings=environment.warnings + warnings + torchrun.warnings),
        torchrun.meeting,
        problems + mistakes + torchrun.problems,
    )


def _translate(typed: dict[str, str], settings: dict[str, Any], overrides: dict[str, Any]) -> Translation:
    """Translate the flags of torchrun that were typed, and those in variables that no setting overrules."""
    flags = flags_from_variables(os.environ, settings | overrides) | typed
    torchrun = translate(flags, lambda: len(visible_gpus(Job(env=settings.get("env", {})))))
    own = [flag_name(name) for name in ("hosts", "host_index", "host_count") if name in overrides]
    theirs = [flag for flag in PLACEMENT if flag in flags]
    if own and theirs:
        torchrun.problems.append(
            f"{own[0]} and {theirs[0]} both say which hosts take part. Use reknit's flags or torchrun's."
        )
    return torchrun


def _supervise(environment: ClusterEnvironment, meeting: MeetingPoint | None, problems: list[str]) -> int:
    """Check the job, run the agent, and return its exit status."""
    job = job_to_run(environment.settings)
    adopt_storage_variables(job)
    if not (job.script or job.module or problems):
        problems.append("There is nothing to run. Give a script, `-m MODULE`, or `script:` in a job file.")
    nodes = NodeList()
    try:
        nodes = NodeList(secret=take_secret()) if meeting else node_list_of(job)
        problems += job.size_problems(size := meeting.size if meeting else nodes.size)
        if size > 1 and job.dir and not is_bucket(job.dir) and (problem := stale_mount_problem(job.dir)):
            problems.append(problem)
        bound_cores(job)
    except ConfigError as error:
        problems.append(str(error))
    if nodes.is_lone_evaluator:  # It is no part of the trainers' job, and sees only the directory.
        job = replace(job, local_dir=None)
    findings = [*(Finding("error", each) for each in problems), *preflight.check_files(job)]
    findings += [
        *preflight.check_secret(nodes),
        *preflight.check_tasks(job, nodes),
        *preflight.check_own_address(_addresses_to_check(job, nodes)),
    ]
    findings += [Finding("warning", each) for each in environment.warnings]
    _refuse_errors(findings)
    findings += preflight.check_storage(job, STORAGE_TIMEOUT)
    _refuse_errors(findings)
    if job.dir and is_bucket(
        job.dir
    ):  # So a restarted worker waits out a refusal, as the one before it would.
        note_proven(job.dir)
    if meeting:  # After the checks, so that a host with a mistake takes no place in the job.
        nodes = meet(meeting, nodes.secret, job.join_timeout, say, job.min_hosts or meeting.size - job.spares)
        job = replace(job, hosts=nodes.hosts, host_index=nodes.index)
        _refuse_errors(
            list(
                preflight.check_own_address(
                    Cluster(tuple(filterfalse(is_placeholder, nodes.hosts[1:])), None)
                )
            )
        )
        if nodes.me.address != nodes.own_id and not is_placeholder(nodes.hosts[nodes.index]):
            say(f"This host takes the place of {nodes.task(nodes.own_id)}, and goes by that name.")
    warnings = [finding.text for finding in findings if finding.level == "warning"]
    watcher = NoticeWatcher(job.spot_notices)
    status, failure = run_agent(job, nodes, environment.name, warnings, watcher.start)
    if failure:
        report_failure(failure)
    # Vertex AI would start this host again on the doomed machine, and SageMaker's launcher report a failure.
    if status == EXIT_PREEMPTED and (is_on_vertex() or job.spot_notices == "sagemaker"):
        watcher.await_shutdown()
    return status


def _addresses_to_check(job: Job, nodes: NodeList) -> Cluster:
    """Return the cluster without this host, if its index is given.

    Such a host never looks up its own name, so it does no harm that Debian maps that name to loopback.
    """
    cluster = nodes.cluster
    if job.host_index is None or not cluster.me or loopback_ip(cluster.me.host):
        return cluster
    return Cluster(tuple(task for task in cluster.tasks if task != cluster.me), cluster.me)


def _refuse_errors(findings: list[Finding]) -> None:
    errors = [finding for finding in findings if finding.level == "error"]
    if errors and all(finding.may_pass for finding in errors):
        raise _Outage(" ".join(finding.text for finding in errors))
    refuse([finding.text for finding in errors], "Cannot start")
