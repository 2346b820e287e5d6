"""A key for any integer seed. `jax.random.key` reads only a seed's lowest 32 bits."""

import functools
from typing import Any

import jax
import numpy as np


def seed_words(seed: Any) -> np.ndarray:
    """A seed as 32-bit words, which can enter jit: itself if it fits one, and else its hash."""
    if not isinstance(seed, int | np.integer | jax.Array) or seed != int(seed):
        raise ValueError(f"'seed' is {seed!r}; expected an integer")
    if 0 <= (seed := int(seed)) < 2**32:
        return np.array([seed], np.uint32)
    return np.random.SeedSequence([int(seed < 0), abs(seed)]).generate_state(3)


def key_from(words: Any) -> jax.Array:
    """The key of `seed_words`. For a seed from 0 to 2³² - 1 it is `jax.random.key(seed)`."""
    return functools.reduce(jax.random.fold_in, words[1:], jax.random.key(words[0]))
