"""Starts a package in a container: unpacks it, installs what it needs, and becomes `reknit run`.

It runs straight from the zip file, before anything is installed, so it uses the standard library alone.
"""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

MODULE = "reknit_bootstrap"
"""This file's name in a package."""
CODE, JOB, LIBRARY, NEEDS = "code", ".reknit-job.yaml", "lib", "needs"
RECEIPT = "receipt"
"""In a package whose code is in the run's bucket, it names that code."""
PACKAGE, SECRET = "job.zip", "token"
"""The two files that a platform delivers, side by side."""

TOOLKIT_SWITCH, TOOLKIT_ENTRY = "SAGEMAKER_TRAINING_MODULE", f"{MODULE}:under_toolkit"
"""The variable that tells SageMaker's toolkit what to call, and its value."""

PREEMPTION = {signal.SIGTERM, signal.SIGUSR1}

RETRIED = 3
"""The status after an outage. Kubernetes counts it against `backoffLimit`, where 1 and 2 fail the job."""
RETRIES_OUTAGES = "REKNIT_RETRIES_OUTAGES"
"""Set by a parent that wants that status too."""

_FAILED, _USAGE, _UNAVAILABLE, _PREEMPTED = 1, 2, 69, 75
_RETRIED_BY_VERTEX = 134  # Vertex AI ends the job for any status but those of SIGABRT and SIGSEGV.
_OLDEST_PYTHON = 3, 11
_LONGEST_VARIABLE = 128 * 1024 - 1


def main() -> None:
    if os.environ.get(TOOLKIT_SWITCH) == TOOLKIT_ENTRY:
        signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION)
        with suppress(ImportError):  # An image need not have the toolkit.
            importlib.import_module("sagemaker_training.trainer").train()
    for number in PREEMPTION:  # As PID 1, it would not even die of them.
        signal.signal(number, lambda number, frame: sys.exit(platform_status(_PREEMPTED)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTION)
    if sys.version_info < _OLDEST_PYTHON:
        _fail(f"reknit needs Python 3.11 or later, and this image has {sys.version.split()[0]}.")
    package, root = Path(__file__).absolute().parent, Path(tempfile.mkdtemp(prefix="reknit-job-"))
    unpack(package, root)
    os.chdir(root / CODE)
    needs = os.fsdecode((root / NEEDS).read_bytes()).split("\0")
    if (root / RECEIPT).exists():  # It takes reknit's own requirements to fetch those of the job.
        _install(needs[: needs.index("--requirement")] if "--requirement" in needs else needs)
        _download_code(root)
    _install(needs)
    if package.with_name(SECRET).exists():
        os.environ["REKNIT_TOKEN"] = package.with_name(SECRET).read_text()
    others = [each for each in os.environ.get("PYTHONPATH", "").split(":") if each not in ("", str(package))]
    os.environ["PYTHONPATH"] = ":".join([str(root / LIBRARY), *others])
    signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION)  # They wait until the agent is ready for them.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "reknit", "run", "--job", JOB])


def under_toolkit() -> None:
    """Replace the process of SageMaker's toolkit with the package, and keep the toolkit's variables.

    The toolkit passes no signal on to a script, and turns any `sys.exit` in its own process into success.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION)
    variables = importlib.import_module("sagemaker_training.environment").Environment().to_env_vars()
    for name, text in variables.items():
        # Hyperparameters can give a name or a length with which no process could start.
        if "=" not in name and len(os.fsencode(f"{name}={text}")) <= _LONGEST_VARIABLE:
            os.environ[name] = text
    del os.environ[TOOLKIT_SWITCH]
    os.execv(sys.executable, [sys.executable, str(Path(__file__).absolute().parent)])


def platform_status(status: int, otherwise: int = _FAILED) -> int:
    """Return the status to exit with, so that the platform starts a host again if that could help.

    `otherwise` replaces the status of an outage where no platform would.
    """
    if status in (_UNAVAILABLE, _PREEMPTED) and is_on_vertex():
        return _RETRIED_BY_VERTEX
    if status == _UNAVAILABLE:
        return RETRIED if {"JOB_COMPLETION_INDEX", RETRIES_OUTAGES} & os.environ.keys() else otherwise
    return status


def is_on_vertex() -> bool:
    return bool({"CLUSTER_SPEC", "CLOUD_ML_JOB_ID", "AIP_CHECKPOINT_DIR"} & os.environ.keys())


def unpack(package: Path, root: Path) -> None:
    with zipfile.ZipFile(package) as archive:
        for member in archive.infolist():
            path = root / os.fsdecode(member.filename.encode())  # This gives the same bytes in any locale.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.read(member))
            path.chmod(member.external_attr >> 16 & 0o777)


def _download_code(root: Path) -> None:
    module, file = "reknit.platforms.packaging.uploaded_code", root / "code.zip"
    done = subprocess.run(
        [sys.executable, "-P", "-m", module, root / RECEIPT, JOB, file],
        env={**os.environ, "PYTHONPATH": f"{root / LIBRARY}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")},
        stderr=subprocess.PIPE,
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-900:]
        _fail(f"The job's code could not be fetched. {reason}", platform_status(_UNAVAILABLE))
    unpack(file, root)
    file.unlink()


def _install(needs: "list[str]") -> None:
    """Install the requirements that the image lacks."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *needs]
    settings = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    done = subprocess.run(pip, env={**os.environ, **settings}, stderr=subprocess.PIPE)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-900:]
        status = platform_status(_UNAVAILABLE, _USAGE)  # The index may be down.
        _fail(f"pip could not install the job's requirements in this image:\n{reason}", status)


def _fail(message: str, status: int = _USAGE) -> None:
    print(f"reknit: {message}", file=sys.stderr)
    failure = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "output", "failure")
    if failure.parent.is_dir():
        failure.write_bytes(message.encode())
    sys.exit(status)
