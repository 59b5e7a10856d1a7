"""The errors that reknit raises, and the exit statuses that report them."""

EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_UNAVAILABLE = 69  # A host or storage stayed away. `bootstrap.platform_status` replaces it.
EXIT_PREEMPTED = 75  # EX_TEMPFAIL
EXIT_INTERRUPTED = 130  # Ctrl-C, as in a shell


class ReknitError(Exception):
    """The base of every reknit error. Its message says what failed, where, and what to do."""

    _is_from_a_peer = False


class Unrecoverable(ReknitError):
    """Marks the errors that would only come again if the job restarted."""


class ConfigError(Unrecoverable, ValueError):
    """An argument, a flag, a job file or the environment is wrong."""


class StateError(Unrecoverable):
    """The state holds something that cannot be saved, or does not match the checkpoint."""


class StorageError(ReknitError):
    """Storage refused a request, or stayed unreachable past the deadline."""


class CheckpointError(Unrecoverable):
    """A checkpoint is absent, damaged, or in a format that this release cannot read."""


class SupersededError(Unrecoverable):
    """A newer job has taken over the directory."""


class PeerError(ReknitError):
    """Another rank did not answer by the deadline, or disagrees with this one."""


class PeerLost(PeerError):
    """Another process failed or vanished first, so the cause of this error lies there."""


class DataError(ReknitError):
    """Input is damaged, is not in the format that was named, or did not arrive by the deadline."""


def exit_status(error: BaseException) -> int:
    return EXIT_USAGE if isinstance(error, ConfigError) else EXIT_FAILED
