"""The `reknit checkpoints gather` command, which copies checkpoints from several disks to one place."""

import os
from contextlib import nullcontext
from typing import Annotated

import typer

from reknit import units
from reknit.arguments import refuse
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.replication import histories, remote_disks
from reknit.checkpoint.replication.gather import Gathering
from reknit.checkpoint.replication.store import SpreadStore
from reknit.cli.display import print_json, print_table, progress
from reknit.cli.flags import option, parse_flags
from reknit.cli.options import STORAGE_TIMEOUT, AsJson, Directory, open_existing
from reknit.cluster.nodes import make_node_list
from reknit.config.job import Job
from reknit.errors import EXIT_FAILED, CheckpointError, ConfigError
from reknit.net import addresses
from reknit.screen import say
from reknit.storage import RetryingStore, Store, open_store


def gather(
    directory: Directory,
    target: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="A directory or bucket URL to collect into.")
    ] = None,
    hosts: str | None = option("hosts"),
    host_index: str | None = option("host_index"),
    join_timeout: str | None = option("join_timeout"),
    as_json: AsJson = False,
) -> None:
    """Collect a directory that is spread over hosts.

    With --hosts, run it on every host, and give TARGET on one. Without, it adds this host's part to TARGET.
    """
    settings, problems = parse_flags({"hosts": hosts, "host_index": host_index, "join_timeout": join_timeout})
    if problems:
        raise ConfigError("\n".join(problems))
    job, own = Job(**settings), open_existing(directory)
    nodes = make_node_list(job.hosts, job.host_index)
    if target is None:
        if not nodes.hosts:
            raise ConfigError("Give the TARGET to gather into, or --hosts to serve the host that has it.")
        if problem := addresses.port_problem(nodes.me):
            raise ConfigError(problem)
        say(f"Serving {own.location} until the host that was given a TARGET is done.")
        remote_disks.serve_readonly(own, nodes, job.join_timeout)
        return
    into = open_store(target, timeout=STORAGE_TIMEOUT)
    if os.path.realpath(into.location) == os.path.realpath(own.location):
        raise ConfigError(f"TARGET is {own.location} itself. Give another directory.")
    alone = nullcontext(SpreadStore([own], [own.location], 0, replicas=1))
    with remote_disks.open_remote(own, nodes, job.join_timeout, say) if nodes.hosts else alone as spread:
        missing = _copy(spread, into)
    if as_json:
        print_json([commit._asdict() | {"problem": problem} for commit, problem in missing.items()])
    else:
        print_table((f"step {c.step}", f"NOT WHOLE: {why}" if why else "ok") for c, why in missing.items())
        whole = sum(problem is None for problem in missing.values())
        print(f"{into.location} has {whole} of {units.count(len(missing), 'checkpoint')}.")
    if any(missing.values()):
        raise typer.Exit(EXIT_FAILED)


def _copy(spread: SpreadStore, into: Store) -> dict[Commit, str | None]:
    """Copy every commit, and return what each still lacks, or None for one that is whole."""
    refuse(histories.problems_of_reading([*spread.disks, into], [*spread.hosts, into.location]))
    spread.repairs = False
    gathering = Gathering(RetryingStore(spread, STORAGE_TIMEOUT), into)
    if not gathering.commits:
        raise CheckpointError(f"{spread.location} has no checkpoint.")
    with progress("Gathering", gathering.nbytes) as gathering.on_progress:
        return gathering.run()
