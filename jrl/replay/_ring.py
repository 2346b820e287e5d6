"""Which rows of a buffer hold data."""

import dataclasses
from collections.abc import Callable

from jrl._common.pytrees import pytree
from jrl.replay._ops import Array, Ops


@pytree
@dataclasses.dataclass
class Ring:
    """The `size` rows before `cursor` are held, going round the end of `capacity` rows.

    Steps are written whole, one row per env. So a row's env is `index % num_envs`, and that env's
    following step is `num_envs` rows further on.

    Attributes:
        evicts: Whether rows can be lost before the cursor reaches them, as with a frame store.
    """

    cursor: Array
    size: Array
    capacity: int = dataclasses.field(metadata={"static": True})
    num_envs: int = dataclasses.field(metadata={"static": True})
    evicts: bool = dataclasses.field(metadata={"static": True})

    def moved(self, cursor: Array, size: Array) -> "Ring":
        return Ring(cursor, size, self.capacity, self.num_envs, self.evicts)

    def scaled(self, scale: Callable[[Array], Array]) -> "Ring":
        """The same steps of more or fewer envs."""
        counts = map(scale, (self.cursor, self.size, self.capacity, self.num_envs))
        return Ring(*counts, evicts=self.evicts)  # type: ignore[misc]

    def age(self, index: Array) -> Array:
        """How many rows were written after this one."""
        return (self.cursor - 1 - index) % self.capacity

    def holds(self, index: Array) -> Array:
        return (index >= 0) & (index < self.capacity) & (self.age(index) < self.size)

    def oldest(self, ops: Ops, count: int) -> Array:
        """The `count` rows from the oldest held one onwards."""
        return (self.cursor - self.size + ops.xp.arange(count, dtype="int32")) % self.capacity

    def newest(self, ops: Ops, count: int) -> Array:
        """The `count` rows before the cursor, oldest first."""
        return (self.cursor - count + ops.xp.arange(count, dtype="int32")) % self.capacity

    def slot(self, ops: Ops, number: Array) -> Array:
        """Map 0 … size − 1 onto the held rows. The map of a full ring stays put as it turns."""
        if not self.evicts:
            return number
        start = ops.select(self.size == self.capacity, 0, self.cursor - self.size)
        return (start + number) % self.capacity

    def window(self, ops: Ops, index: Array, length: int) -> Array:
        """`[..., length]`: each row and the following steps of its env, held or not."""
        offsets = ops.xp.arange(0, length * self.num_envs, self.num_envs, dtype="int32")
        return (index[..., None] + offsets) % self.capacity


@dataclasses.dataclass
class Write:
    """What one `add` did, for a sampler to follow.

    Attributes:
        count: How many rows were written, ending at `after.cursor`.
        endings: Those rows of each flag that ends an episode.
        dropped: How many of the oldest rows of `before` are gone.
        most_dropped: A static bound on `dropped`.
    """

    before: Ring
    after: Ring
    count: int
    endings: list[Array]
    dropped: Array
    most_dropped: int
