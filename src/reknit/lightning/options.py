"""What `attach` was given."""

from typing import NamedTuple

from reknit.state.inventory import State
from reknit.worker.session import Options


class FitOptions(NamedTuple):
    of_session: Options
    state: State | None
    weigh_ranks: bool
