"""Aggregates over runs, with the stratified percentile bootstrap (Agarwal et al., 2021)."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np
from scipy import stats

from jrl._common.ranges import check_range

Aggregate: TypeAlias = Literal["mean", "iqm", "median"]

_RESAMPLES = 5000
_AGGREGATES: dict[str, Callable[..., np.ndarray]] = {
    "mean": np.mean,
    "iqm": functools.partial(stats.trim_mean, proportiontocut=0.25),
    "median": np.median,
}


def estimate(strata: Sequence[np.ndarray], aggregate: Aggregate, confidence: float) -> np.ndarray:
    """The aggregate and its interval's ends, `[3, points]`, from `[runs, points]` of each stratum.

    Each stratum is resampled by itself. If none has two runs, the ends are NaN.
    """
    if aggregate not in _AGGREGATES:
        raise ValueError(f"'aggregate' is {aggregate!r}; expected one of {tuple(_AGGREGATES)}")
    check_range(confidence, "confidence", 0, 1, "()")
    combine = functools.partial(_AGGREGATES[aggregate], axis=-1)
    several = [stratum.T for stratum in strata if len(stratum) > 1]
    single = [stratum.T for stratum in strata if len(stratum) == 1]  # SciPy refuses these.

    def pooled(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        # Resamples lie along an axis before the runs'.
        shape = (*samples[0].shape[:-1], 1)
        fixed = [np.broadcast_to(x if len(shape) == 2 else x[:, None], shape) for x in single]
        return combine(np.concatenate([*samples, *fixed], axis))

    value = combine(np.concatenate(strata).T)
    if not several:
        return np.vstack([value, np.full((2, len(value)), np.nan)])
    options = {"n_resamples": _RESAMPLES, "batch": 100, "method": "percentile", "rng": 0}
    found = stats.bootstrap(several, pooled, axis=-1, confidence_level=confidence, **options)
    return np.vstack([value, *found.confidence_interval])
