"""The migration of the settings of runs that knew less of their env."""

from typing import Any

import numpy as np


def completed(old: dict[str, Any], probes: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A stored run's settings, with those of the `given` record for what it could not know."""
    new = given["settings"]
    if "env" not in probes:  # Only an env from an id had a name.
        unknown = {"env_keywords"} - old.keys() if old.get("env") else {"env", "env_keywords"}
        old = old | {name: new[name] for name in unknown & new.keys()}
    wrappers = str([new.get("env_keywords"), given["fingerprints"]["env"].get("classes")])
    if "ClipAction" in wrappers and np.isinf(old["action_spec"].get("low", 0)).all():
        bounds = {k: x for k, x in new["action_spec"].items() if k in ("low", "high")}
        old = old | {"action_spec": old["action_spec"] | bounds}  # That wrapper hid them.
    return old
