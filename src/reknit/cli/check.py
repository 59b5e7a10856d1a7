"""The `reknit check` command, which finds mistakes in a job before it is run."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from reknit import units
from reknit.agent import preflight
from reknit.agent.preflight import Finding
from reknit.agent.spec import WorkerSpec
from reknit.cli.jobs import cluster_of, node_list_of
from reknit.cluster.nodes import NodeList
from reknit.config.job_file import read_job, read_job_file
from reknit.config.restarts import job_to_run
from reknit.config.storage_variables import adopt_storage_variables
from reknit.config.yaml_source import YamlSource
from reknit.errors import EXIT_USAGE, ConfigError, ReknitError
from reknit.net.tasks import Cluster
from reknit.platforms.base import Submission
from reknit.platforms.registry import PLATFORMS
from reknit.platforms.vertex.training_input import check_training_input, is_training_input
from reknit.storage import is_bucket
from reknit.storage.mounts import mounted_bucket_problem

_STORAGE_TIMEOUT = 5.0
_FILES_SAMPLED = 1000


def check(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A job file or a trainingInput file. Default: TF_CONFIG."),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Open no connection, and write nothing.")
    ] = False,
) -> None:
    """Check a job file or TF_CONFIG, with its storage and its peers."""
    source = YamlSource(file) if file else None
    if source and is_training_input(source):
        findings = _check_training_input(source)
    else:
        findings = _check_job(file, *(read_job(source) if source else ({}, [])), offline)
    for finding in findings:
        print(f"{finding.level}: {finding.text}")
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(EXIT_USAGE)


def _check_training_input(source: YamlSource) -> list[Finding]:
    cluster = units.bullets(check_training_input(source))
    errors = [Finding("error", each) for each in source.problems]
    return errors or [Finding("ok", f"{source.path} is a valid trainingInput file.{cluster}")]


def _check_job(
    file: Path | None, settings: dict[str, Any], problems: list[str], offline: bool
) -> list[Finding]:
    job, cluster, nodes = job_to_run(settings), None, NodeList(settings.get("hosts", ()))
    if file and not (job.script or job.module or problems):
        problems.append(f"{file}: has no `script` or `module`, so there is nothing to run.")
    if job.requirements and not os.path.isfile(job.requirements):
        problems.append(f"The requirements file {job.requirements} does not exist.")
    if hosts := job.host_count or len(job.hosts):  # Otherwise a section or the platform gives the number.
        problems += job.size_problems(hosts)
    of_sections = list(_check_sections(file, settings)) if file and not problems else []
    problems += [each.text for each in of_sections if each.level == "error"]
    if job.dir and not is_bucket(job.dir) and (problem := mounted_bucket_problem(job.dir)):
        problems.append(problem)
    adopt_storage_variables(job)
    try:
        cluster = cluster_of(job)
        nodes = node_list_of(job) if job.hosts and not offline else nodes
    except ConfigError as error:
        problems.append(str(error))
    if not (file or cluster or problems):
        raise ConfigError("There is nothing to check. Give a job file, or set TF_CONFIG.")
    findings = [*(Finding("error", each) for each in problems), *preflight.check_files(job)]
    if file and not findings:
        plan = units.bullets(list(WorkerSpec.of(job, nodes).describe()), most=100)
        findings.append(Finding("ok", f"{file} is valid.{plan}"))
    findings += [each for each in of_sections if each.level == "warning"]
    for name, location in job.inputs.items():
        findings += _check_records(name, location)
    if cluster:
        findings.append(
            Finding("ok", f"TF_CONFIG is valid.{units.bullets(list(_describe_cluster(cluster)))}")
        )
    if not offline:
        findings += preflight.check_storage(job, _STORAGE_TIMEOUT)
        findings += preflight.check_secret(nodes)
        if not problems or not job.hosts:
            findings += preflight.check_cluster(nodes.cluster if job.hosts or not cluster else cluster)
    return findings


def _check_records(name: str, location: str) -> list[Finding]:
    """Say what `Records` would read in a local folder, if that seems to be what the folder is for."""
    from reknit.records.files.listing import list_files
    from reknit.records.files.selection import select
    from reknit.records.formats import names

    some = list(
        itertools.islice((file for _, _, files in os.walk(location) for file in files), _FILES_SAMPLED)
    )
    known = sum(bool(names.format_of(file)) for file in some)
    if not known or (len(some) == _FILES_SAMPLED and known * 10 < len(some) * 9):
        return []
    try:
        chosen = select([list_files(os.path.abspath(location), _STORAGE_TIMEOUT)], None, None)
        kind = names.common_format([file.location for file in chosen.files])
    except ReknitError as error:
        return [Finding("ok", f"The input {name!r} needs more options if Records is to read it. {error}")]
    note = f" {chosen.note()}" if chosen.left_out else ""
    return [Finding("ok", f"The input {name!r} has {units.count(len(chosen.files), f'{kind} file')}.{note}")]


def _check_sections(file: Path, settings: dict[str, Any]) -> Iterator[Finding]:
    # A missing script is reported once, and not again for each platform.
    lacks_script = "script" in settings and not os.path.exists(settings["script"])
    for name in PLATFORMS:
        if unset := read_job_file(file, name)[1]:  # Any other mistake has been found by now.
            yield from (Finding("warning", f"For --on {name}: {each}") for each in unset)
            continue
        if name not in settings.get("sections", {}):
            continue
        try:
            platform = PLATFORMS[name](Submission.of(file, settings, name))
            for warning in [] if lacks_script else platform.review():
                yield Finding("warning", f"For --on {name}: {warning}")
        except ConfigError as error:
            yield Finding("error", f"For --on {name}: {error}")


def _describe_cluster(cluster: Cluster) -> Iterator[str]:
    if cluster.servers:
        yield f"Training is asynchronous, on {units.count(len(cluster.servers), 'parameter server')}."
    else:
        yield f"Training is synchronous, on {units.count(max(1, len(cluster.trainers)), 'worker')}."
    for task in cluster.tasks:
        yield f"{task}, this task" if task == cluster.me else str(task)
