"""Works out the role, the devices and the command of each process on this host."""

import os
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from reknit import units
from reknit.checkpoint.format.manifest import digest
from reknit.checkpoint.memory.room import largest_state
from reknit.checkpoint.tiers.store import tier_folder
from reknit.cluster.nodes import NodeId, NodeList
from reknit.cluster.ranks import RankAssignment, assign_roles
from reknit.config.job import Job
from reknit.state.host_memory import available_memory
from reknit.storage import is_bucket
from reknit.text import printable
from reknit.threads import usable_cores

_MOST_LISTED = 16


@dataclass(frozen=True)
class WorkerSpec:
    job: Job
    nodes: NodeList
    ranks: RankAssignment
    """As expected before the job starts, and then as the controller hands them out."""
    gpus: list[str]

    @classmethod
    def of(cls, job: Job, nodes: NodeList) -> "WorkerSpec":
        trainers = nodes.ids[: nodes.size - job.spares]
        roles = assign_roles(
            nodes, job.workers_per_host, job.ps_per_host, evaluator=job.evaluator, trainers=trainers
        )
        return cls(job, nodes, RankAssignment.of(roles), visible_gpus(job))

    @property
    def own_ranks(self) -> list[int]:
        return self.ranks.on_node(self.nodes.own_id)

    @cached_property
    def own_workers(self) -> list[int]:
        """The processes on this host that compute, and so share its cores and GPUs."""
        workers = [rank for rank in self.own_ranks if self.ranks.role_of(rank) == "worker"]
        return workers or [rank for rank in self.own_ranks if self.ranks.role_of(rank) == "evaluator"]

    @property
    def cores_each(self) -> int:
        return max(1, usable_cores() // max(1, len(self.own_workers)))

    @property
    def threads_each(self) -> int | None:
        """The default of OMP_NUM_THREADS. A line of torchrun's gets torchrun's, since sums depend on it."""
        if self.job.torchrun.counts_workers:
            return 1 if self.job.workers_per_host > 1 else None
        return self.cores_each

    @property
    def shares_gpus(self) -> bool:
        return len(self.gpus) < len(self.own_workers)

    @property
    def tier(self) -> str | None:
        """The folder of this run's local tier on this host."""
        return tier_folder(self.job.local_dir, self.job.dir) if self.job.local_dir and self.job.dir else None

    @property
    def settings(self) -> dict[str, str]:
        """What all hosts must agree on. Local paths may differ."""
        job = self.job
        if not self.nodes.hosts:
            return {}
        settings = {
            "reknit's version": version("reknit"),
            # At a meeting, a replacement of the first host learns the list from here.
            "--hosts": ",".join(self.nodes.ids) if self.nodes.meeting else _listed(self.nodes.ids),
            **(self.nodes.meeting.terms if self.nodes.meeting else {}),
            "the command": shlex.join([job.module or Path(job.script or "").name, *job.args]),
            "--dir": "absent" if not job.dir else job.dir if is_bucket(job.dir) else "a path",
            "--local-dir": "a path" if job.local_dir else "absent",
            "--workers-per-host": job.workers_per_host,
            "--ps-per-host": job.ps_per_host,
            "--evaluator": job.evaluator,
            "the tasks of TF_CONFIG": _listed(self.nodes.roles) or "absent",
            "--spares": job.spares,
            "--min-hosts": job.min_hosts or "absent",
            "--replicas": job.replicas,
            "--max-restarts": job.max_restarts,
            "--stall-timeout": f"{job.stall_timeout:g} s",
            "--grace": f"{job.grace:g} s",
        }
        return {name: printable(str(value)) for name, value in settings.items()}

    def describe(self) -> Iterator[str]:
        """Yield the lines of the plan that the user sees before the start."""
        yield f"command      {shlex.join(self.job.command)}"
        if self.nodes.hosts:
            yield f"hosts        {self.nodes.size}, with {self.ranks}. This is {self.nodes.me}"
        else:
            yield f"host         {socket.gethostname()}, {self.ranks}"
        if self.job.is_elastic(self.nodes.size):
            most, least = self.nodes.size - self.job.spares, self.job.min_hosts
            size = f"{least} to {most}" if least and least < most else most
            yield f"training     on {size} of them" + (
                f", with {units.count(self.job.spares, 'spare')}" if self.job.spares else ""
            )
        for rank in self.own_ranks[:16]:
            name = self.ranks.name(rank)
            parts = [self._describe_device(rank), units.count(self.threads_each or self.cores_each, "core")]
            if not self.ranks.is_async and self.ranks.role_of(rank) == "worker":
                parts.insert(0, "worker" if rank else "chief")
            yield f"{name:<13}{', '.join(parts)}"
        yield f"checkpoints  {self.job.dir or 'where the script puts them'}"
        if self.tier:
            yield f"local tier   {self.tier}"
        if self.job.missing_line:
            yield "restarts     none unless the script imports reknit, or you pass --max-restarts"
            if not self.job.torchrun.no_python:  # A program's Python cannot be read beforehand.
                yield f"to resume    add {self.job.missing_line}"
        elif self.job.snapshots == "off":
            yield "snapshots    off"
        else:
            room = units.size(largest_state(available_memory()))
            yield f"snapshots    {self.job.snapshots}, but none if this host's state needs over {room}"

    def host_name(self, node: NodeId) -> str:
        return self.nodes.task(node).host if self.nodes.hosts else socket.gethostname()

    def gpus_of(self, rank: int, *, several: bool) -> list[int]:
        """Return a process's GPUs as positions in `gpus`. A TensorFlow worker can drive `several`."""
        workers, count = self.own_workers, len(self.gpus)
        # The evaluator gets a GPU that no worker needs, so that it cannot take their memory.
        if self.ranks.evaluator in set(self.own_ranks) - set(workers) and count > len(workers):
            count -= 1
            if rank == self.ranks.evaluator:
                return [count]
        if not (count and rank in workers):
            return []
        each = max(1, count // len(workers)) if several and not self.job.torchrun.virtual_local_rank else 1
        return [(workers.index(rank) * each + offset) % count for offset in range(each)]

    def hides_gpus(self, rank: int) -> bool:
        """Return whether a process sees only its own GPUs, whichever framework its script uses."""
        return self.ranks.is_async or rank == self.ranks.evaluator or self.job.torchrun.virtual_local_rank

    def command(self, rank: int) -> list[str]:
        server = ["-m", "reknit.tensorflow.server"] if self.ranks.is_tf_server(rank) else []
        words = [*server, *self.job.command]
        if self.job.torchrun.counts_workers:  # It is torchrun's one macro.
            return [word.replace("${local_rank}", str(self.own_ranks.index(rank))) for word in words]
        return words

    def _describe_device(self, rank: int) -> str:
        one, several = (
            ", ".join(self.gpus[index] for index in self.gpus_of(rank, several=is_several))
            for is_several in (self.hides_gpus(rank), True)
        )
        if not one:
            return "CPU"
        if self.shares_gpus:
            return f"GPU {one} (shared)"
        return f"GPU {one}" if one == several else f"GPU {one} (with TensorFlow: {several})"


def _listed(names: Sequence[str]) -> str:
    """Return a list as a setting. Every handshake carries it, so a long one goes by its hash."""
    text = printable(",".join(names))
    if len(names) <= _MOST_LISTED:
        return text
    return f"a list of {len(names)} with the hash {digest(text.encode())[:12]}"


def visible_gpus(job: Job) -> list[str]:
    """Return the GPUs that workers may use, as CUDA_VISIBLE_DEVICES names them."""
    visible = job.env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if visible is None and shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
            visible = ",".join(
                subprocess.check_output(query, text=True, timeout=60, stderr=subprocess.DEVNULL).split()
            )
    return [
        name.strip()
        for name in (visible or "").partition("-1,")[0].split(",")
        if name.strip() not in ("", "-1")
    ]
