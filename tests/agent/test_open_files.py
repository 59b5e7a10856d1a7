"""An agent needs more descriptors with every rank."""

import sys


def test_a_job_runs_under_a_soft_limit_on_open_files_that_is_too_low_for_it(launch):
    command = [sys.executable, "-m", "reknit", "run", "-n", 6, launch.script("print('launched')")]
    output = launch.command("sh", "-c", 'ulimit -Sn 32 && exec "$@"', "sh", *command).finish()
    assert output.count("] launched") == 6
