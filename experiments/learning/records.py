"""The finished runs of one table, as one file with a line of JSON for each."""

import json
import re
from pathlib import Path
from typing import Any

from jrl._common.files import lock, publish

STORED = Path(__file__).with_name("results")


def name_of(*parts: object) -> str:
    return re.sub(r"\W+", "-", " ".join(map(str, parts)))


def read(file: Path) -> dict[str, dict[str, Any]]:
    """The records by their names."""
    lines = file.read_text().splitlines() if file.exists() else []
    return {record["name"]: record for record in map(json.loads, lines)}


def write(file: Path, name: str, record: dict[str, Any]) -> None:
    """Add a record, or replace the one of that name."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with lock(file.with_suffix(".lock"), wait=True), publish(file) as partial:
        records = read(file) | {name: {"name": name} | record}
        partial.write_text("".join(json.dumps(records[key]) + "\n" for key in sorted(records)))
