"""The keyword options of `load`, as the readers receive them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jrl.specs import Spec

FOR_COLUMNS = ("columns", "max_episode_steps", "autoreset")


@dataclasses.dataclass(frozen=True)
class Options:
    """See `load`."""

    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    split: str | None = None
    action_spec: Spec = None
    infos: bool = False
    max_episode_steps: int | None = None
    autoreset: str | None = None
    checkpoints: list[int] | None = None
    cache: Path | None = None
    progress: bool = True
    masks: bool = True
