"""A disk that is small, or read-only."""

import shutil
import subprocess
import sys

import pytest

needs_mounts = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"], check=False).returncode != 0,
    reason="needs user and mount namespaces",
)


def on_small_disk(launch, options, *command, **environment):
    """Runs the command with a tmpfs at ./disk."""
    setup = f'mkdir -p disk && mount -t tmpfs -o {options} tmpfs disk && exec "$@"'
    return launch.command(
        "unshare", "-Urm", "sh", "-c", setup, "sh", sys.executable, "-m", "reknit", *command, **environment
    )
