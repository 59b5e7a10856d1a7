"""The interface that every platform implements, and the job as it applies to one of them."""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from reknit.arguments import refuse
from reknit.config.job import LONGEST_NAME, Job
from reknit.config.job_file import write_job
from reknit.config.platform_specs import SPECS
from reknit.errors import ConfigError, ReknitError
from reknit.storage import is_bucket

HIDDEN = "<hidden>"

_FOR_SUBMITTING = ("name", "code", "exclude", "requirements", "gpus_per_host")


class PlatformError(ReknitError):
    """A platform refused a request, or cannot be reached."""


class Platform(Protocol):
    """Starts, follows and stops one job.

    It finds its job by name and keeps no local state, so any process can follow or stop the job. The
    constructor checks the submission against the platform's limits, with no connection and no credentials.
    """

    def review(self) -> list[str]:
        """Return warnings, and raise for files that `start` would refuse. Open no connection."""

    def describe(self) -> str:
        """Return exactly what `start` would send, with secrets hidden."""

    def start(self) -> None:
        """Start the job, unless it is running. If this raises, it leaves nothing running."""

    def follow(self) -> int:
        """Show the job's output from its beginning, and return its exit status."""

    def stop(self) -> bool:
        """Wait until the job has committed and ended. Return False if it was not running."""


@dataclass(frozen=True)
class Submission:
    """A job file's settings, with one platform's section applied."""

    settings: dict[str, Any]
    """The settings that the file gives, as arguments for `Job`."""
    spec: Any
    """The platform's section, as one of the models in `platform_specs`."""
    name: str
    code: Path
    mounts: tuple[str, ...] | None = None
    """The folders that a container gets from outside. None for hosts that are not containers."""
    file: Path | None = None

    @classmethod
    def of(cls, file: Path, settings: dict[str, Any], platform: str) -> "Submission":
        settings, folder = dict(settings), Path(os.path.abspath(file)).parent
        if section := settings.pop("sections", {}).get(platform):
            spec, overrides = section
        elif platform in ("ssh", "slurm"):
            spec, overrides = SPECS[platform](), {}
        else:
            raise ConfigError(f"{file} has no `{platform}:` section. docs/{platform}.md lists its keys.")
        for key, value in overrides.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        for given, other in ("script", "module"), ("module", "script"):
            if given in overrides:
                settings.pop(other, None)
        if "script" in settings:
            settings["script"] = os.path.abspath(settings["script"])
        elif "module" not in settings:
            raise ConfigError(f"{file}: has no `script` or `module`, so there is nothing to run.")
        if settings.get("gpus_per_host"):
            settings.setdefault("workers_per_host", settings["gpus_per_host"])
        settings.pop("host_index", None)
        code = Path(settings.get("code", folder))
        name = settings.get("name") or _default_name(code, folder / file.stem)
        made = cls(settings, spec, name, code, file=folder / file.name)
        refuse(made.job.size_problems(made.host_count))
        return made

    @property
    def job(self) -> Job:
        return Job(**self.settings)

    @property
    def host_count(self) -> int:
        return self.job.host_count or len(self.job.hosts) or 1

    def changed(self, **settings: Any) -> "Submission":
        """Return a copy with these settings. None removes a setting."""
        merged = {key: value for key, value in (self.settings | settings).items() if value is not None}
        return replace(self, settings=merged)

    def on_allotted_hosts(self) -> "Submission":
        """Return a copy with a count in place of `hosts`, for a platform that chooses them."""
        return self.changed(hosts=None, host_count=self.host_count)

    def in_containers(self, *mounts: str) -> "Submission":
        return replace(self.on_allotted_hosts(), mounts=mounts)

    def shown_job_file(self, *, is_moved: bool = True) -> str:
        """Return the file that each host runs, without the values of `env`. Any of them may be a secret."""
        masked = self.changed(env=dict.fromkeys(self.job.env, HIDDEN) or None)
        return os.fsdecode(masked.job_file(is_moved=is_moved))

    def is_mounted(self, location: str) -> bool:
        return any(map(Path(location).is_relative_to, self.mounts or ()))

    def saving_under(self, staging: str) -> "Submission":
        """Return a copy whose `dir` is in a bucket, since a local one vanishes with the container.

        The local path becomes part of the URL, so that a job with another `dir` starts afresh.
        """
        if is_bucket(directory := self.job.dir or str(self.code / "run")):
            return self
        # The absolute path would differ between two people's copies of a project.
        path, roots = Path(directory), ((self.code, ""), (Path.home(), "_home"), (Path("/"), "_root"))
        inner = next(Path(mark, path.relative_to(root)) for root, mark in roots if path.is_relative_to(root))
        return self.changed(dir=f"{staging.rstrip('/')}/{self.name}/{'/'.join(inner.parts) or '_code'}")

    def job_file(self, *, is_moved: bool) -> bytes:
        """Return the file that each host runs. If the code `is_moved`, paths into it follow it."""
        settings = {key: value for key, value in self.settings.items() if key not in _FOR_SUBMITTING}
        return write_job(settings, self._moved if is_moved else str)

    def _moved(self, location: str) -> str:
        if self.is_mounted(location) and location != self.settings.get("script"):
            return location
        if (path := Path(location)).is_relative_to(self.code):
            inner = str(path.relative_to(self.code))
            # The dot keeps it from being read as a home or a URL.
            return f"./{inner}" if re.match(r"[~\s]|.*:", inner) else inner
        if self.mounts is None and path.is_relative_to(Path.home()):
            return f"~/{path.relative_to(Path.home())}"
        return location


def already_running(name: str, where: str) -> ConfigError:
    return ConfigError(
        f"The job {name} is already running on {where}. Add --follow or --stop, "
        "or give this one another `name` and `dir`."
    )


def never_submitted(name: str, where: str) -> ConfigError:
    return ConfigError(f"There is no job {name} on {where}. Submit it first, without --follow.")


def missing_extra(extra: str, error: ImportError) -> ConfigError:
    return ConfigError(
        f"This needs reknit's '{extra}' extra ({error.name} is missing). "
        f"In reknit's folder, run `pip install '.[{extra}]'`."
    )


def _default_name(code: Path, file: Path) -> str:
    """Return a name that does not depend on where the project is. A hash stands for what does not fit."""
    root = Path(os.path.commonpath([code, file.parent]))
    parts = (*code.relative_to(root.parent).parts, *file.relative_to(root).parts)
    words = "-".join(re.findall(r"[a-z0-9]+", "-".join(parts).lower()))
    name = words if words[:1].isalpha() else f"job-{words}"
    if name == "-".join(parts) and len(name) <= LONGEST_NAME:
        return name
    digest = hashlib.sha256(os.fsencode("/".join(parts))).hexdigest()[:8]
    return f"{name[: LONGEST_NAME - len(digest) - 1].rstrip('-')}-{digest}"
