"""python -m benchmarks [NAME...]: each in a process of its own, so that none inherits another's memory."""

import compileall
import subprocess
import sys
from pathlib import Path

NAMES = [
    "disk",
    "interference",
    "memory",
    "scaling",
    "s3",
    "recovery",
    "snapshots",
    "overhead",
    "replication",
    "fit",
    "goodput",
    "trainers",
    "elastic",
    "sizes",
    "ranks",
    "records",
    "formats",
    "growth",
    "aging",
    "control_plane",
]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"Unknown: {', '.join(unknown)}. The benchmarks are: {', '.join(NAMES)}.")
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)  # As an install does, and the peers have.
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
