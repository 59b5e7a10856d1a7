"""Checks a job before it starts. The checks yield findings, so that all mistakes are reported at once."""

import ast
import glob
import importlib.machinery
import importlib.util
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from reknit import units
from reknit.checkpoint.format import keys
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.tiers.store import tier_folder
from reknit.cluster.nodes import TOKEN, NodeList
from reknit.config.job import Job
from reknit.errors import ReknitError, StorageError, Unrecoverable
from reknit.net import addresses
from reknit.net.tasks import Cluster
from reknit.storage import Missing, RetryingStore, is_bucket, open_store, split_url
from reknit.storage.mounts import mounted_bucket_problem

_LITTLE_SPACE = 100e6
_SHORT_SECRET = 16


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    text: str
    may_pass: bool = False
    """It is an outage, and no mistake of the user's."""


def check_files(job: Job) -> Iterator[Finding]:
    """Check the script or module and the local inputs, without opening a connection."""
    if job.module:
        top = job.module.partition(".")[0]
        path = [os.getcwd(), *job.env.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
        if not (importlib.machinery.PathFinder.find_spec(top, path) or importlib.util.find_spec(top)):
            yield Finding("error", f"There is no module {top!r} here or in this Python's packages.")
    elif job.script and job.torchrun.no_python:
        if not shutil.which(job.script, path=job.env.get("PATH")):
            yield Finding(
                "error", f"With --no-python, {job.script} must be a program that this user can run."
            )
    elif job.script:
        yield from _check_script(Path(job.script))
    for name, location in job.inputs.items():
        if not is_bucket(location) and not (os.path.exists(location) or glob.glob(location)):
            yield Finding("error", f"The input {name!r} is {location}, which matches no file.")


def check_storage(job: Job, timeout: float) -> Iterator[Finding]:
    """Check that the job's directory takes a write, and that its inputs in buckets exist."""
    if job.dir:
        yield from _as_findings(_check_directory(job.dir, timeout))
    if job.local_dir:
        yield from _as_findings(_check_local_dir(job.local_dir, job.dir, timeout))
    for name, location in job.inputs.items():
        if is_bucket(location):
            yield from _as_findings(_check_bucket_input(name, location, timeout))


def check_secret(nodes: NodeList) -> Iterator[Finding]:
    if len(nodes.secret) < _SHORT_SECRET:
        yield Finding(
            "warning", f"{TOKEN} is short enough to guess. `openssl rand -hex 32` makes a good one."
        )


def check_tasks(job: Job, nodes: NodeList) -> Iterator[Finding]:
    if job.is_elastic(nodes.size) and (fixed := sorted({"ps", "evaluator"}.intersection(nodes.roles))):
        yield Finding(
            "error",
            "--spares and --min-hosts need hosts that can stand in for one another, "
            f"but TF_CONFIG has a task of the type {fixed[0]}.",
        )


def check_own_address(cluster: Cluster) -> Iterator[Finding]:
    yield from (Finding("error", problem) for problem in addresses.loopback_problems(cluster))
    if cluster.me:
        problem = addresses.port_problem(cluster.me)
        yield Finding("error", problem) if problem else Finding("ok", f"Port {cluster.me.port} is free.")


def check_cluster(cluster: Cluster) -> Iterator[Finding]:
    """Check this task's own address, and that its peers answer."""
    yield from check_own_address(cluster)
    peers = [task for task in cluster.tasks if task != cluster.me and task.role != "evaluator"]
    absent = addresses.absent(peers)
    for task in peers:
        if task in absent:
            yield Finding("error", f"Cannot reach {task}: {absent[task]}.")
        else:
            yield Finding("ok", f"{task} answers.")


def _as_findings(check: Iterator[Finding]) -> Iterator[Finding]:
    """Yield a check's findings, and the error that it raises as one more."""
    try:
        yield from check
    except ReknitError as error:
        yield Finding("error", str(error), may_pass=not isinstance(error, Unrecoverable))


def _check_script(script: Path) -> Iterator[Finding]:
    if re.fullmatch(r"python[0-9.]*", script.name) and not (script.is_file() and script.suffix == ".py"):
        yield Finding(
            "error", f"Leave out `{script}`: give the script alone, and reknit's own Python runs it."
        )
    elif not os.path.exists(script):
        hint = units.did_you_mean(
            script.name, [Path(each).name for each in glob.glob(glob.escape(str(script.parent)) + "/*.py")]
        )
        yield Finding("error", f"The script {script} does not exist.{hint}")
    elif script.suffix == ".sh":
        yield Finding("error", f"The script {script} is not a Python file. To run it, pass --no-python.")
    elif not script.is_file() or not os.access(script, os.R_OK):
        yield Finding("error", f"The script {script} is not a Python file that this user can read.")
    elif script.suffix in (".yaml", ".yml"):
        yield Finding("error", f"{script} looks like a job file. Use `reknit run --job {script}`.")
    else:
        try:
            ast.parse(script.read_bytes())
        except (SyntaxError, ValueError) as error:
            yield Finding(
                "error", f"The script {script} is not valid Python: {error}.".replace("<unknown>, ", "")
            )


def _check_directory(directory: str, timeout: float) -> Iterator[Finding]:
    store = open_store(directory, timeout=timeout)
    key, data = keys.PROBE + secrets.token_hex(8), secrets.token_bytes(1024)
    store.put(key, data)
    try:
        if store.read(key, 0, len(data)) != data or key not in store.list(keys.ATTEMPTS):
            raise StorageError(
                f"{store.location} did not give back what was written to it. Use other storage."
            )
    finally:
        with suppress(Missing):
            store.delete(key)
    yield Finding("ok", f"{store.location} takes a write and gives it back.")
    if not is_bucket(store.location):
        repository = Repository(store)
        needed = max(
            [each.nbytes for each in repository.summaries(repository.commits()[-1:])] + [_LITTLE_SPACE]
        )
        free = shutil.disk_usage(store.location).free
        if free < needed:
            yield Finding(
                "warning", f"{store.location} has only {units.size(free)} free. Checkpoints may not fit."
            )
        else:
            yield Finding("ok", f"{store.location} has {units.size(free)} free.")


def _check_local_dir(local_dir: str, directory: str | None, timeout: float) -> Iterator[Finding]:
    if not directory:
        yield Finding("error", "--local-dir needs --dir, the bucket or shared directory that it drains to.")
    elif not is_bucket(directory) and Path(local_dir).resolve().is_relative_to(Path(directory).resolve()):
        yield Finding(
            "error", f"--local-dir {local_dir} lies in --dir. Give a folder on the host's own disk."
        )
    elif problem := mounted_bucket_problem(local_dir):
        yield Finding("error", f"--local-dir must be on the host's own disk. {problem}")
    else:
        yield from _check_directory(tier_folder(local_dir, directory), timeout)


def _check_bucket_input(name: str, location: str, timeout: float) -> Iterator[Finding]:
    from reknit.storage.bucket import BucketStore

    scheme, bucket, pattern = split_url(location)
    store = BucketStore(f"{scheme}://{bucket}")
    if RetryingStore(store, timeout).retry("list", lambda: store.has_match(pattern)):
        yield Finding("ok", f"The input {name!r} is there.")
    else:
        yield Finding("error", f"The input {name!r} is {location}, which matches no object.")
