"""Sends a worker's stdout or stderr to the screen and to the files that torchrun's flags ask for."""

import os
from string import Template

from reknit.agent.output.console import STDERR, STDOUT, Console, Labeller
from reknit.agent.process.logs import LogWriter
from reknit.config.torchrun_options import TorchrunOptions

_FDS = {"stdout": STDOUT, "stderr": STDERR}
_TEE_LABEL = "[${role_name}${local_rank}]:"


class OutputStream:
    def __init__(self, screen: Labeller | None, logs: LogWriter, file: str, matches: Labeller | None) -> None:
        self._screen, self._logs, self._file, self._matches = screen, logs, file, matches
        self._labellers = [each for each in (screen, matches) if each]
        self.write(b"", b"")  # So that the file exists.

    def write(self, data: bytes, shown: bytes) -> None:
        """Store `data`, of which the screen gets the part `shown`."""
        if self._file:
            self._logs.append(self._file, data)
        if self._matches:
            self._matches.feed(data)
        if self._screen:
            self._screen.feed(shown)

    def tick(self) -> None:
        if self._screen:
            self._screen.tick()

    def flush(self) -> None:
        for labeller in self._labellers:
            labeller.flush()


class StreamRouter:
    """Lays the files out as torchrun does, in a folder of this agent's own."""

    def __init__(self, options: TorchrunOptions, console: Console, logs: LogWriter) -> None:
        self._options, self._console, self._logs = options, console, logs
        self._suffix = os.urandom(4).hex()

    def open(self, name: str, local_rank: int, variables: dict[str, str]) -> dict[str, OutputStream]:
        """Return the streams of the worker that is called `name` and starts with those variables."""
        return {stream: self._open(stream, name, local_rank, variables) for stream in _FDS}

    def _open(self, stream: str, name: str, local_rank: int, variables: dict[str, str]) -> OutputStream:
        options, logs = self._options, self._logs
        run = variables["TORCHELASTIC_RUN_ID"].replace("/", "_")
        folder = f"{run}_{self._suffix}/attempt_{variables['TORCHELASTIC_RESTART_COUNT']}"
        is_teed = options.tee.has(local_rank, stream)
        is_redirected = options.redirects.has(local_rank, stream)
        file = f"{folder}/{local_rank}/{stream}.log" if is_teed or is_redirected else ""
        is_left_out = options.shown_local_ranks and local_rank not in options.shown_local_ranks
        if is_left_out or (is_redirected and not is_teed):
            return OutputStream(None, logs, file, None)
        label, matches = f"[{name}] ", None
        if is_teed:
            label = Template(
                variables.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _TEE_LABEL
            ).safe_substitute(role_name=variables["ROLE_NAME"], rank=variables["RANK"], local_rank=local_rank)
            if texts := list(map(os.fsencode, options.filters.get(stream, ()))):
                logs.append(filtered := f"{folder}/filtered_{stream}.log", b"")
                matches = Labeller(
                    lambda lines: logs.append(filtered, lines),
                    label,
                    lambda line: any(text in line for text in texts),
                )
        screen = Labeller(lambda lines: self._console.write(_FDS[stream], lines), label)
        return OutputStream(screen, logs, file, matches)
