"""Translates the flags of torchrun into a job's settings, and the point at which its hosts meet."""

import re
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from reknit.cluster.nodes import MOST_HOSTS, EtcdServer, MeetingPoint
from reknit.config.job import MOST_WORKERS, parse_setting
from reknit.config.torchrun_options import StreamChoice, TorchrunOptions
from reknit.config.values import explain, parse_whole
from reknit.errors import ConfigError
from reknit.net.deadline import LAST_CALL
from reknit.net.tasks import Task, split_address
from reknit.threads import usable_cores

_STATIC_PORT = 29500
_DEFAULT_PORTS = {"static": _STATIC_PORT, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
_NUMA_BINDINGS = ("node", "socket", "exclusive", "core-complex")
# No process can handle the first two, and the others tell the agent about its workers or its own faults.
_UNHANDLED_SIGNALS = ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGPIPE", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")

PLACEMENT = (
    *("--nnodes", "--node-rank", "--standalone", "--master-addr", "--master-port", "--local-addr"),
    *("--rdzv-endpoint", "--rdzv-backend", "--rdzv-id", "--rdzv-conf"),
)
"""The flags that say which hosts take part."""
_SETTINGS = {"--max-restarts": "max_restarts", "--log-dir": "log_dir", "--shutdown-timeout": "grace"}
_HARMLESS = ("--monitor-interval", "--start-method", "--run-path")
_OF_WORKERS = (
    *("--role", "--no-python", "--virtual-local-rank", "--numa-binding", "--signals-to-handle"),
    *("--redirects", "--tee", "--local-ranks-filter"),
    *("--duplicate-stdout-filters", "--duplicate-stderr-filters"),
)
# These name plug-ins of torchrun's own agent. Each has its default, and what happens instead.
_WITHOUT_EFFECT = {
    "--logs-specs": ("default", "Each rank's output goes to a file of its own in --log-dir."),
    "--event-log-handler": ("null", "Events go to the log in --dir, which `reknit report` reads."),
}

SWITCHES = ("--standalone", "--module", "--run-path", "--no-python", "--virtual-local-rank")
"""The flags that take no value."""
TORCHRUN_FLAGS = (
    *("--nproc-per-node", "--module"),
    *(*PLACEMENT, *_SETTINGS, *_HARMLESS, *_OF_WORKERS, *_WITHOUT_EFFECT),
)


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)
    """Arguments for `Job`."""
    options: TorchrunOptions = field(default_factory=TorchrunOptions)
    meeting: MeetingPoint | None = None
    """None unless the flags ask for several hosts."""
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def flags_from_variables(variables: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the flags that `PET_` variables stand for, except those that `settings` have decided."""
    decides = _SETTINGS | dict.fromkeys(PLACEMENT, "hosts") | {"--nproc-per-node": "workers_per_host"}
    found = {flag: variables.get(f"PET_{flag[2:].upper().replace('-', '_')}") for flag in TORCHRUN_FLAGS}
    return {
        flag: text
        for flag, text in found.items()
        if text and not (flag in SWITCHES and text == "0") and decides.get(flag) not in settings
    }


def translate(flags: Mapping[str, str], count_gpus: Callable[[], int]) -> Translation:
    """Return what torchrun's flags mean to reknit, with every mistake in them."""
    result = Translation()
    for flag, text in flags.items():
        try:
            if flag == "--nproc-per-node":
                result.settings["workers_per_host"] = _count_workers(text, count_gpus)
                result.options.counts_workers = True
            elif flag in _SETTINGS:
                result.settings[_SETTINGS[flag]] = _parse(_SETTINGS[flag], text, flag)
            elif flag in _OF_WORKERS and text:
                _set_option(result.options, flag, text)
            elif flag in _WITHOUT_EFFECT and text != _WITHOUT_EFFECT[flag][0]:
                result.warnings.append(f"{flag} has no effect. {_WITHOUT_EFFECT[flag][1]}")
        except ConfigError as error:
            result.problems.append(str(error))
    result.options.run_id = "" if "--standalone" in flags else flags.get("--rdzv-id", "")
    result.options.no_python &= "--run-path" not in flags
    try:
        _place(flags, result)
    except ConfigError as error:
        result.problems.append(str(error))
    return result


def _parse(setting: str, text: str, what: str) -> Any:
    try:
        return parse_setting(setting, text)
    except ValidationError as invalid:
        raise ConfigError(explain(invalid.errors()[0], what)) from None


def _count_workers(text: str, count_gpus: Callable[[], int]) -> int:
    if text.strip().isdecimal():
        return parse_whole(text, "--nproc-per-node", 1, MOST_WORKERS)
    if text not in ("gpu", "cpu", "auto"):
        raise ConfigError(f"--nproc-per-node must be a number, gpu, cpu or auto, not {text!r}.")
    if text != "cpu" and (gpus := count_gpus()):
        return gpus
    if text == "gpu":
        raise ConfigError(
            "--nproc-per-node is gpu, but this host shows no GPU. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or give a number."
        )
    # Like torchrun, this ignores a container's quota, so that the world size stays the same.
    return min(usable_cores(), MOST_WORKERS)


def _set_option(options: TorchrunOptions, flag: str, text: str) -> None:
    match flag:
        case "--role":
            options.role = text
        case "--no-python":
            options.no_python = True
        case "--virtual-local-rank":
            options.virtual_local_rank = True
        case "--numa-binding":
            if text not in _NUMA_BINDINGS:
                raise ConfigError(f"{flag} must be one of {', '.join(_NUMA_BINDINGS)}, not {text!r}.")
            options.numa_binding = text
        case "--signals-to-handle":
            options.signals = frozenset(map(_signal_number, text.replace(",", " ").split()))
        case "--redirects":
            options.redirects = _stream_choice(flag, text)
        case "--tee":
            options.tee = _stream_choice(flag, text)
        case "--local-ranks-filter":
            ranks = (parse_whole(each, f"each of {flag}", 0, MOST_WORKERS - 1) for each in text.split(","))
            options.shown_local_ranks = frozenset(ranks)
        case _:  # Two commas stand for one in a filter's text.
            texts = [each.replace("\0", ",") for each in text.replace(",,", "\0").split(",")]
            options.filters[flag.split("-")[3]] = texts


def _signal_number(name: str) -> int:
    if name in _UNHANDLED_SIGNALS or name not in signal.Signals.__members__:
        raise ConfigError(
            f"--signals-to-handle has {name}, which is no signal that can stop a job. Remove it."
        )
    return signal.Signals[name]


def _stream_choice(flag: str, text: str) -> StreamChoice:
    if re.fullmatch("[0-3]", text):
        return StreamChoice(int(text))
    if not re.fullmatch("([0-9]{1,4}:[0-3],)*[0-9]{1,4}:[0-3]", text):
        raise ConfigError(
            f"{flag} must be 0, 1, 2 or 3, or one for each local rank as in 0:1,1:3, not {text!r}."
        )
    return StreamChoice(0, {int(each[:-2]): int(each[-1]) for each in text.split(",")})


def _place(flags: Mapping[str, str], result: Translation) -> None:
    """Add to `result` which hosts take part."""
    least, size = _count_hosts(flags.get("--nnodes", "1"))
    if least < size:
        result.settings["min_hosts"] = least
    backend = flags.get("--rdzv-backend", "static")
    options = _rendezvous_options(flags.get("--rdzv-conf", ""))
    if timeout := options.get("join_timeout") or options.get("timeout"):
        result.settings["join_timeout"] = _parse("join_timeout", timeout, "The timeout in --rdzv-conf")
    if "--standalone" in flags and size > 1:
        raise ConfigError(f"--standalone means one host, but --nnodes is {size}. Remove one of them.")
    rank = None
    if "--node-rank" in flags and backend == "static" and "--standalone" not in flags:
        rank = parse_whole(flags["--node-rank"], f"With --nnodes {size}, --node-rank", 0, size - 1)
    elif flags.get("--node-rank", "0") != "0":
        result.warnings.append("--node-rank has no effect: as in torchrun, only a static rendezvous uses it.")
    first = Task("host", 0, "localhost", _STATIC_PORT)
    if size > 1:
        first = _first_host(flags, backend)
        etcd = _etcd_server(first, backend, options) if backend.startswith("etcd") else None
        if etcd:
            options.pop("is_host", None)  # It says who runs c10d's store.
        if "is_host" in options and rank is None and _is_true(options["is_host"]):
            rank = 0
        result.meeting = MeetingPoint(
            first,
            size,
            rank,
            run_id=flags.get("--rdzv-id", "none"),
            own_host=_address(flags["--local-addr"], first.port, "--local-addr")[0]
            if flags.get("--local-addr")
            else None,
            may_lead=_is_true(options.get("is_host", "1")),
            last_call=_last_call(options),
            etcd=etcd,
        )
    if "--nnodes" in flags or "--standalone" in flags:
        # This keeps a platform from filling in its own hosts. The meeting adds the others.
        result.settings |= {"hosts": (first,), "host_index": 0}


def _count_hosts(text: str) -> tuple[int, int]:
    least, most = (parse_whole(each, "--nnodes", 1, MOST_HOSTS) for each in (text.split(":", 1) * 2)[:2])
    if least > most:
        raise ConfigError(f"--nnodes is {text}, but the smaller number comes first, as in {most}:{least}.")
    return least, most


def _rendezvous_options(text: str) -> dict[str, str]:
    pairs = [each.partition("=") for each in text.split(",") if each.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ConfigError(f"--rdzv-conf must look like key=value,key=value, not {text!r}.")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _last_call(options: Mapping[str, str]) -> float:
    text = options.get("last_call_timeout")
    return parse_whole(text, "last_call_timeout in --rdzv-conf", 0, 10**6) if text else LAST_CALL


def _is_true(text: str) -> bool:
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise ConfigError(f"is_host in --rdzv-conf must be true or false, not {text!r}.")
    return text.lower()[0] in "1ty"


def _first_host(flags: Mapping[str, str], backend: str) -> Task:
    if backend not in _DEFAULT_PORTS:
        raise ConfigError(
            f"--rdzv-backend is {backend}, which is none of torchrun's own: {', '.join(_DEFAULT_PORTS)}. "
            "Use c10d, with the first host as --rdzv-endpoint."
        )
    if endpoint := flags.get("--rdzv-endpoint") or ("localhost" if backend.startswith("etcd") else ""):
        return Task("host", 0, *_address(endpoint, _DEFAULT_PORTS[backend], "--rdzv-endpoint"))
    port = parse_whole(flags.get("--master-port", str(_STATIC_PORT)), "--master-port", 1, 65535)
    return Task("host", 0, *_address(flags.get("--master-addr", "127.0.0.1"), port, "--master-addr"))


def _etcd_server(address: Task, backend: str, options: Mapping[str, str]) -> EtcdServer:
    if (protocol := options.get("protocol", "http").lower()) not in ("http", "https"):
        raise ConfigError(f"protocol in --rdzv-conf must be http or https, not {protocol!r}.")
    files = ("cacert", "cert", "key") if backend == "etcd" else ("ca_cert", "ssl_cert", "ssl_cert_key")
    prefix = options.get("etcd_prefix", "/torchelastic/" + ("p2p" if backend == "etcd" else "rendezvous"))
    return EtcdServer(address, prefix, protocol, *map(options.get, files))


def _address(text: str, default_port: int, what: str) -> tuple[str, int]:
    text = text.strip()
    if text.count(":") > 1 and re.fullmatch(r"[0-9A-Fa-f:.]+", text):
        text = f"[{text}]"
    try:
        return split_address(text if re.search(r":[0-9]+$", text) else f"{text}:{default_port}")
    except ValueError as error:
        raise ConfigError(f"{what}: {error}") from None
