"""The reference documents every public package."""

import inspect
import re
from pathlib import Path

import jrl

PACKAGES = [
    *(f"jrl.{n}" for n in jrl.__all__ if inspect.ismodule(getattr(jrl, n))),
    "jrl.agents.policies",
    "jrl.envs.adapters",
    "bridge",
]


def test_the_reference_has_every_package():
    pages = Path(__file__).parents[1].glob("docs/reference/*.md")
    documented = re.findall(r"^::: (\S+)", "\n".join(map(Path.read_text, pages)), re.MULTILINE)
    assert sorted(documented) == sorted(PACKAGES)
