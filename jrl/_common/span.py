"""The extent of one sample, in a replay buffer or a dataset."""

from typing import NamedTuple


class Span(NamedTuple):
    """What is read for each drawn row: a transition of `n_step` steps, or a sequence of them."""

    n_step: int
    sequence_length: int | None = None
    burn_in: int = 0

    @property
    def is_one_row(self) -> bool:
        return self == (1, None, 0)
