"""The agent's handle on a process that forks warm workers for one rank."""

import json
import os
import select
import sys
import time
from pathlib import Path

from reknit.agent.process.child import Child, python_command
from reknit.config.job import Job
from reknit.ipc import runtime_dir
from reknit.ipc.messages import Forked, Imported, Ready

_FORK_WITHIN = 10.0


def roots_of(job: Job) -> list[str]:
    """Return the folders that a worker's search path is made from."""
    script = os.path.dirname(os.path.realpath(job.script)) if job.script else os.getcwd()
    return [script, os.getcwd(), sys.prefix]


def relocated(imports: list[Imported], theirs: list[str], ours: list[str]) -> list[Imported]:
    """Return another host's imports as they would be on this one, where the code may lie elsewhere."""
    innermost_first = sorted(zip(theirs, ours, strict=True), key=lambda pair: -len(pair[0]))

    def move(path: str) -> str:
        found = (new + path[len(old) :] for old, new in innermost_first if f"{path}/".startswith(f"{old}/"))
        return next(found, path)

    return [
        Imported(each.module, each.changes, list(map(move, each.path)), move(each.cwd)) for each in imports
    ]


class Standby(Child):
    def __init__(self, prefix: Path, imports: list[Imported], environment: dict[str, str]) -> None:
        super().__init__(prefix)
        self.imports = imports
        self.is_ready = False
        self._forked: int | None = None
        self._requests = self.make_pipe("requests")
        settings = [
            {name: getattr(each, name) for name in ("module", "changes", "path", "cwd")} for each in imports
        ]
        (self.runtime_dir / "imports").write_text(json.dumps(settings))
        self.spawn(
            python_command("standby", []), environment | {runtime_dir.RUNTIME_DIR: str(self.runtime_dir)}
        )
        os.write(self._requests, b"\n")

    def pump(self) -> None:
        self.read("stdout")
        self.read("stderr")
        for report in self.reports():
            self.is_ready |= isinstance(report, Ready)
            self._forked = report.pid if isinstance(report, Forked) else self._forked

    def fork(self, command: list[str], environment: dict[str, str]) -> int | None:
        """Return the new worker's pid, or None if it must start cold."""
        request = {"command": command, "environment": environment}
        try:
            (self.runtime_dir / "request").write_text(json.dumps(request))
        except OSError:
            return None
        os.write(self._requests, b"\n")
        self._forked, deadline = None, time.monotonic() + _FORK_WITHIN
        while (
            self._forked is None and self.is_ready and time.monotonic() < deadline and not self._has_exited()
        ):
            select.select([self.pipes["reports"]], [], [], 0.01)
            self.pump()
        return self._forked

    def close(self) -> None:
        os.close(self._requests)
        super().close()

    def _has_exited(self) -> bool:
        """Look for an exit without collecting it, which is the process manager's job."""
        return not (self.pid and self.is_alive) or bool(
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        )
