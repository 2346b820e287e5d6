"""Batches from torch's data sources, converted ahead of their use."""

import functools
import multiprocessing
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tensordict.nn import interaction_type, set_interaction_type
from torch.utils.data import DataLoader

from bridge._devices import Placement
from bridge.conversion import to_jax
from bridge.loaders import check_workers_can_read
from jrl._prefetch import Background, background

__all__ = ["prefetch"]


def prefetch(
    iterable: Iterable[Any], *, size: int = 2, device: Placement = None
) -> Background[Any]:
    """Iterate once over a torch data source, while a thread fetches and converts the next batches.

    Batches keep their order, and are copies: the source may reuse its buffers. An error of the
    source is raised in its place among them. The thread stops when the source ends, and when the
    iterator is closed or dropped. Until then the source belongs to that thread.

    Args:
        iterable: A `DataLoader`, a TorchRL `ReplayBuffer` or `Collector`, or any other iterable of
            what `to_jax` takes.
        size: The most batches that are held ready or in progress.
        device: A `jax.Device` or a sharding, as for `to_jax`.

    Returns:
        An iterator with `close()`, which is also a context manager.

    Example:
        >>> list(prefetch(DataLoader(torch.arange(4), batch_size=2)))
        [Array([0, 1], dtype=int32), Array([2, 3], dtype=int32)]
    """
    if isinstance(iterable, DataLoader) and iterable.num_workers > 0 and _forks(iterable):
        check_workers_can_read(iterable.dataset)
    batches = map(functools.partial(to_jax, device=device), iterable)
    return background(_with_modes(batches, interaction_type(), torch.is_grad_enabled()), size)


def _with_modes(batches: Iterator[Any], exploration: Any, grad: bool) -> Iterator[Any]:
    """Start from the caller's modes, and keep changes to this thread.

    A collector would otherwise set its exploration type for the whole process, and an evaluation
    on the caller's thread would act at random.
    """
    with set_interaction_type(exploration, thread_local=True), torch.set_grad_enabled(grad):
        yield from batches


def _forks(loader: DataLoader[Any]) -> bool:
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork"
