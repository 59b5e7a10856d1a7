"""The settings of a job. Each is declared here once, with its type, its default and its flag."""

import math
import os
import re
import signal
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import BeforeValidator, TypeAdapter

from reknit.arguments import parse_duration
from reknit.cluster.nodes import MOST_HOSTS, TOKEN, parse_hosts
from reknit.cluster.tf_config import parse_tf_config
from reknit.config.torchrun_options import TorchrunOptions
from reknit.config.values import (
    NAME,
    Boolean,
    Duration,
    Table,
    Text,
    Words,
    as_text,
    choice,
    from_text,
    joined,
    matching,
    validator,
    whole,
)
from reknit.errors import ConfigError
from reknit.net.tasks import Task
from reknit.storage import is_bucket, resolve
from reknit.units import KIB, count

MOST_WORKERS = 1024
LONGEST_NAME = 44  # With what each platform adds, it fits the 63 characters that they allow.
LONGEST_VARIABLE = 128 * KIB - 1
"""Linux's limit, for the name and the value together."""

# The agent sets these, and a fixed value would make every worker the same rank.
_PER_WORKER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")


@dataclass(frozen=True)
class Flag:
    """Marks a setting that `reknit run` also takes as an option of the same name."""

    metavar: str | None
    help: str
    short: str = ""
    opposite: str = ""
    """The option that turns a Boolean setting off."""


class Section(NamedTuple):
    """What a job file says under the name of one platform."""

    spec: Any
    """One of the models in `platform_specs`."""
    overrides: dict[str, Any]


def _module(text: str) -> str:
    if not all(part.isidentifier() for part in text.split(".")):
        raise ConfigError(f"{NAME} must be a dotted name such as pkg.train, not {text!r}.")
    return text


def _local(text: str) -> str:
    if is_bucket(resolve(text)):
        raise ConfigError(f"{NAME} must be a local path, not {text}.")
    return text


def _beside_file(value: object, file: Path | None) -> str:
    """Return a path as seen from the folder of the job file, if there is one."""
    text = as_text(value)
    if not file:
        return text
    is_relative = text.strip() and not re.match(r"\s*(~|[A-Za-z][A-Za-z0-9+]+:)", text)
    return os.path.join(file.parent, text) if is_relative else os.path.expanduser(text)


def _hosts(value: object, file: Path | None) -> tuple[Task, ...]:
    if "@" in (text := joined(value, ",")) and file:
        raise ConfigError(
            "hosts are how the hosts reach each other, so they take no user. "
            "Put user@host in `logins` under `ssh:`."
        )
    return parse_hosts(text, NAME)


def _time_limit(text: str) -> float:
    if text.strip().isdecimal():  # Slurm would read minutes, and the clouds seconds.
        raise ConfigError(f'{NAME} needs a unit, as in "{text.strip()}m" or "{text.strip()}h".')
    return parse_duration(text, NAME)


def _with_names(table: object) -> object:
    """Pair each value of a table with its name, which pydantic does not pass to the value's validator."""
    return {name: (name, value) for name, value in table.items()} if isinstance(table, dict) else table


def _variable(entry: tuple[str, object], _: Path | None) -> str:
    name, text = entry[0], as_text(entry[1])
    if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
        raise ConfigError(f"{name!r} cannot name an environment variable. Use letters, digits and _.")
    if name in _PER_WORKER:
        raise ConfigError(f"reknit sets {name} for each worker. Remove it.")
    if name == TOKEN:
        raise ConfigError(f"{TOKEN} is a secret. Set it in each agent's environment, and not in a file.")
    if (length := len(os.fsencode(f"{name}={text}"))) > LONGEST_VARIABLE:
        raise ConfigError(
            f"{name} has {length:,} bytes, and no process can start with a variable of over "
            f"{LONGEST_VARIABLE:,}. Put the value in a file, and pass its path."
        )
    if name == "TF_CONFIG":
        parse_tf_config(text)
    return text


def _input(entry: tuple[str, object], file: Path | None) -> str:
    name, location = entry
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise ConfigError(f"{name!r} cannot name an input. Use letters, digits, _ and -.")
    if not location:
        raise ConfigError(f"{NAME} is empty. Give a path, a glob or a URL.")
    return resolve(_beside_file(location, file))


_PATH = BeforeValidator(lambda value, info: _beside_file(value, info.context))
_Location = Annotated[str | None, from_text(resolve), _PATH]
_LocalPath = Annotated[str | None, from_text(lambda text: resolve(_local(text))), _PATH]
_Variables = Annotated[Table[Annotated[str, validator(_variable)]], BeforeValidator(_with_names)]
_Inputs = Annotated[Table[Annotated[str, validator(_input)]], BeforeValidator(_with_names)]
_JOB_NAME = matching(
    rf"[a-z]([a-z0-9-]{{0,{LONGEST_NAME - 2}}}[a-z0-9])?",
    f"at most {LONGEST_NAME} small letters, digits and inner hyphens, starting with a letter",
)


@dataclass(frozen=True)
class Job:
    """What to run and how. It holds typed values, and `parse_setting` reads one of them from text."""

    script: Annotated[str | None, from_text(_local), _PATH] = None
    module: Annotated[str | None, from_text(_module)] = None
    dir: Annotated[_Location, Flag("DIR", "Where checkpoints and events go.")] = None
    local_dir: Annotated[
        _LocalPath, Flag("DIR", "A folder on each host's own disk. Saves commit there, and go on to --dir.")
    ] = None
    workers_per_host: Annotated[int, whole(1, MOST_WORKERS), Flag("N", "Default: 1.", short="-n")] = 1
    ps_per_host: Annotated[
        int, whole(0, MOST_WORKERS), Flag("N", "Train asynchronously, on parameter servers.")
    ] = 0
    evaluator: Annotated[
        Boolean, Flag(None, "Score checkpoints beside training.", opposite="--no-evaluator")
    ] = False
    hosts: Annotated[
        tuple[Task, ...],
        validator(_hosts),
        Flag("A:PORT,B:PORT", "All hosts, in the same order on each."),
    ] = ()
    host_index: Annotated[
        int | None,
        whole(0, MOST_HOSTS - 1),
        Flag("I", "Which of them this is, from 0. Default: found by address."),
    ] = None
    host_count: Annotated[
        int | None, whole(1, MOST_HOSTS), Flag("N", "In a Kubernetes JobSet: how many pods there are.")
    ] = None
    spares: Annotated[
        int, whole(0, MOST_HOSTS - 1), Flag("N", "How many of the hosts wait to replace a lost one.")
    ] = 0
    min_hosts: Annotated[
        int | None,
        whole(1, MOST_HOSTS),
        Flag("N", "Go on with as few hosts as this. Default: the size is fixed."),
    ] = None
    replicas: Annotated[
        int, whole(1, MOST_HOSTS), Flag("N", "Copies of a checkpoint on private disks. Default: 2.")
    ] = 2
    join_timeout: Annotated[Duration, Flag("TIME", "How long to wait for a host. Default: 15m.")] = 900.0
    max_restarts: Annotated[
        int,
        whole(0, 1_000_000),
        Flag("N", "In a row without progress. Default: 3, if the script imports reknit."),
    ] = 3
    stall_timeout: Annotated[Duration, Flag("TIME", "Restart after no step for this long. Default: 10m.")] = (
        600.0
    )
    grace: Annotated[Duration, Flag("TIME", "Time to save after a signal. Default: 2m.")] = 120.0
    log_dir: Annotated[_LocalPath, Flag("DIR", "For each rank's output. Default: DIR/logs.")] = None
    cold: Annotated[Boolean, Flag(None, "Whether restarts import the framework anew.", opposite="--warm")] = (
        False
    )
    snapshots: Annotated[
        str,
        choice("auto", "every-step", "off"),
        Flag(
            "auto|every-step|off",
            "Copies of the state in memory, for restarts. Default: auto, for 1% of the time.",
        ),
    ] = "auto"
    spot_notices: Annotated[
        str | None,
        choice("ec2", "gce", "azure"),
        Flag("ec2|gce|azure", "Save and leave when that cloud posts a spot notice."),
    ] = None
    spot: Boolean = False
    args: Words[Text] = field(default_factory=list)
    env: _Variables = field(default_factory=dict)
    inputs: _Inputs = field(default_factory=dict)

    # The rest is for `reknit submit`.
    name: Annotated[str | None, _JOB_NAME] = None
    code: _LocalPath = None
    exclude: Words[Text] = field(default_factory=list)
    requirements: _LocalPath = None
    gpus_per_host: Annotated[int, whole(0, MOST_WORKERS)] = 0
    time_limit: Annotated[float | None, from_text(_time_limit)] = None
    sections: dict[str, Section] = field(default_factory=dict)

    platform_grace: float = math.inf
    """The seconds from a preemption's notice to the kill, if the platform has been found to fix them."""
    torchrun: TorchrunOptions = field(default_factory=TorchrunOptions)
    missing_line: str = ""
    """What the script needs in order to resume. If set, restarts wait until a worker has imported reknit."""

    @property
    def real_grace(self) -> float:
        """The seconds that a save has after a preemption's notice."""
        return min(self.grace, self.platform_grace)

    def grace_after(self, number: int) -> float:
        """Return the time to save after a signal. A platform's own grace period begins only with SIGTERM."""
        return self.real_grace if number == signal.SIGTERM else self.grace

    @property
    def survives_a_host(self) -> bool:
        """Whether the job may go on while one of its hosts is away."""
        return bool(self.spares or self.min_hosts)

    def is_elastic(self, hosts: int) -> bool:
        """Return whether fewer than all of that many hosts may train."""
        return self.hosts_to_spare(hosts) > 0

    def hosts_to_spare(self, hosts: int) -> int:
        """Return how many of its `hosts` the job can train without."""
        return hosts - self.min_hosts if self.min_hosts else self.spares

    def full_world_size(self, hosts: int) -> int | None:
        """Return how many ranks train when all `hosts` are there, or None if the size is fixed."""
        return max(self.world_sizes(hosts), default=None)

    def world_sizes(self, hosts: int) -> tuple[int, ...]:
        """Return each number of ranks that may train under `min_hosts`."""
        if self.ps_per_host:  # Only the chief runs the loop, and each worker's batch stays as it is.
            return ()
        counts = range(self.min_hosts, hosts - self.spares + 1) if self.min_hosts else ()
        return tuple(each * self.workers_per_host for each in counts)

    def size_problems(self, hosts: int) -> list[str]:
        """Return why `spares` and `min_hosts` do not fit a job of that many hosts, spares included."""
        has = f"The job has {count(hosts, 'host')}"
        if self.spares >= hosts:
            return [f"{has}, so with --spares {self.spares} none would train. Spares count among the hosts."]
        if self.min_hosts and self.min_hosts > hosts - self.spares:
            waiting = f", {self.spares} of them spare" if self.spares else ""
            return [
                f"{has}{waiting}, so --min-hosts {self.min_hosts} can never train. Lower it, or add hosts."
            ]
        return []

    @property
    def command(self) -> list[str]:
        """The arguments that follow `python`, or with `--no-python` the whole command."""
        program = ["-m", self.module] if self.module else [self.script or ""]
        return [*program, *self.args]

    @property
    def environment(self) -> dict[str, str]:
        return self.env | {input_variable(name): location for name, location in self.inputs.items()}


SETTINGS: dict[str, Any] = {
    each.name: each.type
    for each in fields(Job)
    if each.name not in ("sections", "platform_grace", "torchrun", "missing_line")
}
PATHS = {name for name, kind in SETTINGS.items() if _PATH in get_args(kind)}
FLAGS = {name: mark for name, kind in SETTINGS.items() for mark in get_args(kind) if isinstance(mark, Flag)}


def parse_setting(name: str, value: object, file: Path | None = None) -> Any:
    """Return the typed value of a setting from a flag or from `file`, or raise `ValidationError`."""
    return _adapter(name).validate_python(value, context=file)


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    """Build a setting's validator when it is first given, which keeps the command quick to start."""
    return TypeAdapter(SETTINGS[name])


def input_variable(name: str) -> str:
    return f"REKNIT_INPUT_{name.upper().replace('-', '_')}"
