"""The command behind `make generated`."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from support.processes import ROOT

# NumPy and the frameworks read these when they are imported.
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "HF_HUB_OFFLINE"], "1")
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2"}
os.environ["PYTHONPATH"] += f"{os.pathsep}{ROOT}/tests/support/startup"
sys.path.append(f"{ROOT}/tests/support/startup")


def main():
    from generated.campaign import try_all
    from generated.summary import summarize
    from generated.trials import PASSES
    from generated.writers import script_of

    parser = argparse.ArgumentParser(prog="python -m generated")
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--folder", type=Path, help="Where the outcomes stay. By default, only failures do.")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(tempfile.mkdtemp(prefix="reknit-generated-"))
    folder.mkdir(parents=True, exist_ok=True)
    scripts = [script_of(seed) for seed in arguments.seeds]
    outcomes = try_all(scripts, folder.absolute())
    print(summarize(scripts, outcomes))
    if failed := [each.seed for each in outcomes if each.verdict not in PASSES]:
        sys.exit(f"These seeds did not pass: {' '.join(map(str, failed))}")
    if not arguments.folder:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
