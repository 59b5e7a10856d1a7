"""Packs the user's code and the job into one zip file. With reknit added, Python can run that file."""

import fnmatch
import glob
import io
import os
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from reknit import units
from reknit.arguments import refuse
from reknit.errors import ConfigError
from reknit.platforms.base import Submission
from reknit.platforms.packaging import bootstrap
from reknit.platforms.packaging.requirements import without_reknit
from reknit.platforms.packaging.uploaded_code import UploadedCode
from reknit.storage import is_bucket
from reknit.text import printable

LARGEST = 256_000_000
MOST_FILES = 20_000

_NEVER = (".*", "__pycache__", "*.egg-info", "node_modules")
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "attempts/[0-9]*.json")
"""The files that mark a folder as a virtual environment, a conda one, or the directory of a run."""


class Package:
    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._files = _select(submission)
        job = submission.job
        for what, path in ("script", job.script), ("requirements", job.requirements):
            if path and Path(path) not in self._files:
                why = "is left out of" if Path(path).is_relative_to(submission.code) else "is outside"
                raise ConfigError(
                    f"The {what} {path} {why if os.path.exists(path) else 'does not exist in'} "
                    f"{submission.code}, the folder that is copied. See `code` and `exclude`."
                )
        if submission.mounts is not None:  # Nothing else can put a file into a container's copy.
            refuse(
                [
                    f"The input {name!r} is {location}, which matches no file that is copied. "
                    "See `exclude`, or give a bucket."
                    for name, location in self._inputs_left_behind()
                    if Path(location).is_relative_to(submission.code)
                ]
            )

    def describe(self) -> str:
        size = units.size(sum(self._files.values()))
        return f"{units.count(len(self._files), 'file')} ({size}) from {self._submission.code}"

    def warnings(self) -> Iterator[str]:
        for name, location in self._inputs_left_behind():
            if Path(location).is_relative_to(self._submission.code) or glob.glob(location):
                yield f"The input {name!r} is not copied, so the hosts must have their own {location}."

    def code(self) -> bytes:
        """Return a zip file of the code and the job, for hosts that have reknit."""
        return _zip(self._members(self._submission, {}))

    def runnable(self, extra: str = "") -> bytes:
        """Return a zip file that needs only Python and pip. `extra` is an extra of reknit to install."""
        return _zip(self._runnable_members(extra))

    def split(self) -> tuple[bytes, UploadedCode]:
        """Return a runnable zip file without the user's files, and those files for the run's bucket."""
        members, job_file = self._runnable_members(""), f"{bootstrap.CODE}/{bootstrap.JOB}"
        names = [  # The user's own job file has the values of `env` too, which may be secret.
            name
            for name, content in members.items()
            if name.startswith(f"{bootstrap.CODE}/") and name != job_file and content != self._submission.file
        ]
        code = _zip({name: members.pop(name) for name in names})
        uploaded = UploadedCode(self._submission.job, self._submission.name, code)
        return _zip(members | {bootstrap.RECEIPT: uploaded.receipt}), uploaded

    def _runnable_members(self, extra: str) -> dict[str, Path | bytes]:
        submission, job = self._submission, self._submission.job
        if path := job.env.get("PYTHONPATH"):  # It would replace the one that leads workers to reknit.
            submission = submission.changed(env=job.env | {"PYTHONPATH": f"../{bootstrap.LIBRARY}:{path}"})
        try:
            edited, extras = (
                without_reknit(Path(job.requirements), self._files) if job.requirements else ({}, set())
            )
        except OSError as error:
            raise _unreadable(error) from None
        extras.add(extra)
        if any(each.startswith("s3://") for each in (job.dir or "", *job.inputs.values())):
            extras.add("aws")
        needs = list(_needs(extras))
        if job.requirements:
            needs += ["--requirement", str(Path(job.requirements).relative_to(submission.code))]
        start: dict[str, Path | bytes] = {
            "__main__.py": f"import {bootstrap.MODULE}\n{bootstrap.MODULE}.main()\n".encode(),
            f"{bootstrap.MODULE}.py": Path(bootstrap.__file__),
            bootstrap.NEEDS: os.fsencode("\0".join(needs)),
        }
        return {**start, **_reknit(), **self._members(submission, edited)}

    def _inputs_left_behind(self) -> Iterator[tuple[str, str]]:
        submission, code = self._submission, self._submission.code
        copied = {*self._files, *(above for file in self._files for above in file.parents)} - {*code.parents}
        for name, location in submission.job.inputs.items():
            if not (is_bucket(location) or submission.is_mounted(location) or Path(location) in copied):
                pattern = os.path.relpath(location, code)
                if copied.isdisjoint(
                    code / each for each in glob.iglob(pattern, root_dir=code, recursive=True)
                ):
                    yield name, location

    def _members(self, submission: Submission, edited: dict[Path, bytes]) -> dict[str, Path | bytes]:
        return {
            **{
                f"{bootstrap.CODE}/{path.relative_to(submission.code)}": edited.get(path, path)
                for path in self._files
            },
            f"{bootstrap.CODE}/{bootstrap.JOB}": submission.job_file(is_moved=True),
        }


def _select(submission: Submission) -> dict[Path, int]:
    """Return the files to copy, with their sizes."""
    job, code, files, total = submission.job, submission.code, dict[Path, int](), 0
    patterns = [*_NEVER, *(each.removeprefix("./").strip("/") for each in job.exclude)]

    def is_wanted(path: Path) -> bool:
        names = path.name, str(path.relative_to(code))
        if str(path) in (job.dir, job.local_dir, job.log_dir) or any(
            fnmatch.filter(names, each) for each in patterns
        ):
            return False
        return not any(glob.glob(mark, root_dir=path) for mark in _NOT_CODE)

    def walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        for path in filter(is_wanted, sorted(folder.iterdir())):
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in above:  # Links are followed, but not in circles.
                yield from walk(path, (*above, path.resolve()))

    try:
        for path in walk(code, (code.resolve(),)):
            files[path] = path.stat().st_size
            if (total := total + files[path]) > LARGEST or len(files) > MOST_FILES:
                raise ConfigError(
                    f"{code} is too much to copy: over {units.size(LARGEST)} or {MOST_FILES:,} files, "
                    f"at {path.relative_to(code)}. List data under `exclude`, or give a smaller `code`."
                )
    except OSError as error:
        raise _unreadable(error) from None
    return files


def _reknit() -> dict[str, Path | bytes]:
    """Return the files of this installation, since reknit is in no package index."""
    root, about = Path(__file__).parents[2], metadata.distribution("reknit")
    return {
        **{
            f"{bootstrap.LIBRARY}/{path.relative_to(root.parent)}": path
            for path in sorted(root.rglob("*"))
            if path.is_file() and "__pycache__" not in path.parts
        },
        f"{bootstrap.LIBRARY}/reknit-{about.version}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: reknit\nVersion: {about.version}\n".encode()
        ),
    }


def _needs(extras: set[str]) -> Iterator[str]:
    """Yield reknit's own requirements, with those of `extras`."""
    for line in metadata.requires("reknit") or ():
        requirement, _, marker = line.partition(";")
        if "extra" not in marker:  # The container's pip judges a marker such as `python_version`.
            yield line
        elif marker.split()[-1].strip("'\"") in extras:
            yield requirement.strip()


def _zip(members: dict[str, Path | bytes]) -> bytes:
    """Return a zip file without timestamps, so that the same files give the same bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, source in members.items():
            info = zipfile.ZipInfo(printable(os.fsencode(name)))
            is_program = isinstance(source, Path) and os.access(source, os.X_OK)
            info.external_attr = (0o100755 if is_program else 0o100644) << 16
            try:
                data = source.read_bytes() if isinstance(source, Path) else source
            except OSError as error:
                raise _unreadable(error) from None
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _unreadable(error: OSError) -> ConfigError:
    return ConfigError(f"Cannot copy {error.filename}: {error.strerror}. See `code` and `exclude`.")
