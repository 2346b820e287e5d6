"""D4RL's normalised scores."""

import re
from typing import Any

import numpy as np

# Returns of a random policy and of an expert, from D4RL's `infos.py` (Fu et al., 2020). The first
# entry whose words all occur in a name applies.
_REFERENCES = {
    "bullet halfcheetah": (-1275.766996, 2381.6725),
    "bullet hopper": (20.058972, 1441.8059623430963),
    "bullet ant": (373.705955, 2650.495),
    "bullet walker2d": (16.523877, 1623.6476303317536),
    "bullet maze2d open": (8.75, 64.15),
    "bullet maze2d umaze": (32.46, 153.99),
    "bullet maze2d medium": (14.87, 238.05),
    "bullet maze2d large": (1.82, 285.92),
    "maze2d open dense": (11.17817, 27.166538620695782),
    "maze2d umaze dense": (68.537689, 193.66285642381482),
    "maze2d medium dense": (44.264742, 297.4552547777125),
    "maze2d large dense": (30.569041, 303.4857382709002),
    "maze2d open": (0.01, 20.66),
    "maze2d umaze": (23.85, 161.86),
    "maze2d medium": (13.13, 277.39),
    "maze2d large": (6.7, 273.99),
    "antmaze": (0.0, 1.0),
    "ant maze": (0.0, 1.0),
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
    "pen": (96.262799, 3076.8331017826877),
    "hammer": (-274.856578, 12794.134825156867),
    "relocate": (-6.425911, 4233.877797728884),
    "door": (-56.512833, 2880.5693087298737),
    "kitchen": (0.0, 4.0),
}


def normalized_score(task: str, returns: Any) -> Any:
    """D4RL's score, 100 · (return - random) / (expert - random).

    Args:
        task: A name such as `hopper-medium-v2`, `hopper_medium-v2.hdf5` or `Hopper-v5`.
        returns: A number or an array.

    Examples:
        >>> float(normalized_score("hopper-medium-v2", 3234.3))
        100.0
    """
    return score(returns, *references(task))


def references(task: str) -> tuple[float, float]:
    """The random and expert returns of the task that a name mentions."""
    words = set(re.findall(r"[a-z0-9]+", task.lower()))
    for name, scores in _REFERENCES.items():
        if words.issuperset(name.split()):
            return scores
    raise ValueError(
        f"{task!r} names no task with reference scores. Call normalized_score(task, returns) "
        f"with one of: {', '.join(name.replace(' ', '-') for name in _REFERENCES)}"
    )


def score(returns: Any, random: float, expert: float) -> Any:
    returns = np.asarray(returns) if isinstance(returns, list | tuple) else returns
    return 100 * ((returns - random) / (expert - random))
