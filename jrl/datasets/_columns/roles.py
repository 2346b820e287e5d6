"""Which columns are the observation, the action and the rest."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax

# The keys of `columns=`, each with the conventional names of its column.
CONVENTIONAL = {
    "observation": ("observations", "observation", "obs"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "next_observation": ("next_observations", "next_observation", "next_obs"),
    "terminated": (
        *("terminals", "terminal", "terminations", "termination"),
        *("terminated", "terminateds"),
    ),
    "truncated": (
        *("timeouts", "timeout", "time_outs", "time_out", "timelimit.truncated"),
        *("truncations", "truncation", "truncated", "truncateds"),
    ),
    "done": ("dones", "done"),
    "start": ("episode_starts", "episode_start"),
    "episode": ("episode", "episode_id", "episode_index"),
    "env": ("env", "env_id", "env_index", "env_idx"),
    "step": ("step", "timestep", "frame_index"),
}
NESTED = ("observation", "next_observation", "action")
FLAGS = ("terminated", "truncated", "done")
ORDERING = ("episode", "env", "step")
EXAMPLE = "columns={'observation': ['x', 'y'], 'action': 'a', 'reward': 'r', 'episode': 'id'}"

_ROLE_OF = {name: role for role, names in CONVENTIONAL.items() for name in names}


def conventional(name: str) -> str | None:
    """The role that a column of this name has by convention."""
    first, nested, _ = _plain(name).partition("/")
    role = _ROLE_OF.get(first)
    return None if nested and role not in NESTED else role


def check(given: Any) -> None:
    """Refuse a `columns=` of the wrong form."""
    if not isinstance(given, Mapping):
        raise TypeError(f"'columns' is {given!r}; expected a dict, as in {EXAMPLE}")
    for role, choice in given.items():
        if role not in CONVENTIONAL:
            raise ValueError(f"'columns' has the key {role!r}; expected any of {[*CONVENTIONAL]}")
        leaves = jax.tree.leaves(choice)
        are_names = leaves and all(isinstance(x, str) for x in leaves)
        if choice is not None and (
            not are_names or (isinstance(choice, Mapping) and role not in NESTED)
        ):
            raise TypeError(f"columns[{role!r}] is {choice!r}; expected names of columns")
        if any(x.startswith("~") for x in leaves) and role not in FLAGS:
            raise ValueError(f"columns[{role!r}] is {choice!r}, but ~ negates only {FLAGS}")


def count_known(names: Collection[str], given: Mapping[str, Any]) -> int:
    """How many of these names have a role, by `columns=` or by convention."""
    distinct = {name.casefold() for name in names}
    named = sum(bool(find(wanted, distinct)) for wanted in jax.tree.leaves(dict(given)))
    return named + sum(bool(conventional(name)) for name in distinct)


def assign(names: list[str], named: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list]]:
    """Give columns their roles.

    Returns:
        Each role's column, list to join, dict or None. And the columns that may have a role of one
        value per row by their names, which their values must still bear out.
    """
    chosen = {role: resolve(choice, names) for role, choice in named.items()}
    if "observation" in chosen and "next_observation" not in chosen:
        # Only the successors of these very columns will do.
        after = jax.tree.map(lambda name: find(f"next_{name}", names), chosen["observation"])
        alike = len({jax.tree.structure(tree) for tree in (after, chosen["observation"])}) == 1
        chosen["next_observation"] = after if alike else None
    elif all(isinstance(chosen.get(role), list) for role in NESTED[:2]):
        _pair(chosen, named)

    wanted = jax.tree.leaves(dict(named))
    patterns = {x: found for x in wanted if isinstance(found := find(x, names), list)}
    taken = set(jax.tree.leaves([find(x, names) for x in wanted if x not in patterns]))
    candidates: dict[str, list[str]] = {}
    for name in names:
        role = conventional(name)
        if role and role not in chosen and (name not in taken or role == "start"):
            candidates.setdefault(role, []).append(name)
    _refuse_overlap(patterns, chosen | candidates)

    for role in (*NESTED, "reward"):
        for name in candidates.pop(role, ()):
            put(chosen, [role, *name.split("/")[1:]], name)
    if chosen.get("observation") is None or chosen.get("action") is None:
        raise ValueError(
            f"expected the columns 'observations' and 'actions', but found {some(names)}. "
            f"Say which is which, as in {EXAMPLE}."
        )
    return chosen, candidates


def resolve(choice: Any, names: list[str]) -> Any:
    """A value of `columns=`, with its names as the file spells them."""
    if isinstance(choice, Mapping):
        return {key: resolve(part, names) for key, part in choice.items()}
    if not isinstance(choice, str):
        return choice and jax.tree.leaves([resolve(part, names) for part in choice])
    if found := find(choice, names):
        return found
    close = difflib.get_close_matches(choice, names, 1)
    hint = f" Is it '{close[0]}'?" if close else ""
    raise ValueError(f"there is no column '{choice}', only {some(names)}.{hint}")


def find(wanted: str, names: Collection[str]) -> Any:
    """The column of this name, the dict of those in this group, or the list that `*` matches."""
    key = _plain(wanted.removeprefix("~"))
    same = [name for name in names if name == wanted] or [x for x in names if _plain(x) == key]
    if len(same) > 1:
        raise ValueError(f"{len(same)} columns are called '{wanted}'")
    if same:
        return same[0]
    group: dict[str, Any] = {}
    for name in names:
        if name.casefold().startswith((f"{key}/", f"{key}.")):
            put(group, name[len(key) + 1 :].split(name[len(key)]), name)
    pattern = key.replace("[", "[[]")
    return group or [name for name in names if fnmatch.fnmatchcase(_plain(name), pattern)]


def put(tree: dict[str, Any], path: list[str], value: Any) -> None:
    """Add a column to a nested dict."""
    for part in path[:-1]:
        tree = tree.setdefault(part, {}) if isinstance(tree, dict) else tree
    if not isinstance(tree, dict) or path[-1] in tree:
        raise ValueError(f"two columns stand for '{'/'.join(path)}'. Choose one in columns=.")
    tree[path[-1]] = value


def some(names: list[str]) -> str:
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20) or "nothing"


def _pair(chosen: dict[str, Any], named: Mapping[str, Any]) -> None:
    """Keep a wildcard's successors out of the observation, and in the order of its numbers."""
    before, after = chosen["observation"], chosen["next_observation"]
    if isinstance(named["observation"], str) and set(after) < set(before):
        before = chosen["observation"] = [name for name in before if name not in after]
    numbers = [[tuple(re.findall(r"\d+", name)) for name in part] for part in (before, after)]
    by_number = dict(zip(numbers[1], after, strict=True))
    if isinstance(named["next_observation"], str) and sorted(numbers[0]) == sorted(by_number):
        chosen["next_observation"] = [by_number[number] for number in numbers[0]]


def _refuse_overlap(patterns: Mapping[str, list[str]], roles: Mapping[str, Any]) -> None:
    """Refuse a wildcard that also matches a column with another role."""
    members = {role: set(jax.tree.leaves(choice)) for role, choice in roles.items()}
    for pattern, matches in patterns.items():
        for name in matches:
            own = [role for role in members if name in members[role]]
            if len(own) > 1:
                raise ValueError(
                    f"'{pattern}' matches '{name}', which would be both '{own[0]}' and "
                    f"'{own[1]}'. Narrow the pattern, or list the columns."
                )


def _plain(name: str) -> str:
    return " ".join(name.split()).casefold()
