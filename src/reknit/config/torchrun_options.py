"""What torchrun's flags ask of each worker, where reknit has no setting of its own."""

from dataclasses import dataclass, field

_BITS = {"stdout": 1, "stderr": 2}


@dataclass(frozen=True)
class StreamChoice:
    """The streams that `--redirects` or `--tee` names: 1 for stdout, 2 for stderr, and 3 for both."""

    of_all: int = 0
    by_local_rank: dict[int, int] = field(default_factory=dict)

    def has(self, local_rank: int, stream: str) -> bool:
        return bool(self.by_local_rank.get(local_rank, self.of_all) & _BITS[stream])


@dataclass
class TorchrunOptions:
    counts_workers: bool = False
    """`--nproc-per-node` was given, so the workers get as many threads as under torchrun."""
    role: str = "default"
    run_id: str = ""
    no_python: bool = False
    virtual_local_rank: bool = False
    numa_binding: str = ""
    signals: frozenset[int] = frozenset()
    """Those of `--signals-to-handle`."""
    shown_local_ranks: frozenset[int] | None = None
    redirects: StreamChoice = StreamChoice()
    tee: StreamChoice = StreamChoice()
    filters: dict[str, list[str]] = field(default_factory=dict)
    """For each stream, the texts whose lines also go to one file for the whole host."""
