"""Runs a function in a fork, which has the frameworks imported already."""

import atexit
import os
import signal
import sys
import traceback
from contextlib import suppress


def fork(function, *arguments):
    """Start a process that exits as a script would, and return its pid."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    status = 0
    try:
        atexit._clear()
        function(*arguments)
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(bool(exit.code))
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        status = 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kill_group(pid):
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
