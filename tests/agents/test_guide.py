"""The tables of `docs/agents.md` and `docs/learning.md` say what the code and the results say."""

import dataclasses
import re
from pathlib import Path

import pytest

import jrl
from experiments.learning.table import Results
from experiments.learning.tasks import TASKS
from jrl.agents import DQN, PPO, PQN
from jrl.specs import Box, Discrete
from tests.agents.helpers import AGENTS, PRESETS

DOCS = Path(__file__).parents[2] / "docs"
PARTS = re.split(r"^#+ (.*)\n", (DOCS / "agents.md").read_text(), flags=re.MULTILINE)
SECTIONS = dict(zip(PARTS[1::2], PARTS[2::2], strict=True))


def rows(section):
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def documented(name, fields, shared=True):
    """The defaults in the shared tables, and over them those in the table of the agent's family."""
    found = {}
    for heading, section in SECTIONS.items():
        family = AGENTS.keys() & re.findall(r"\w+", heading)
        if "| setting | default |" not in section or not (name in family if family else shared):
            continue
        for setting, cell, _ in rows(section):
            defaults, setting = dict(re.findall(r"(\w*) ?`([^`]*)`", cell)), setting.strip("`")
            if (text := defaults.get(name, defaults.get(""))) and (family or setting in fields):
                found[setting] = eval(text, {"jrl": jrl})
    return found


@pytest.mark.parametrize("name", AGENTS)
def test_the_guide_has_every_setting_with_its_default(name):
    defaults = {field.name: field.default for field in dataclasses.fields(AGENTS[name])}
    parent = {"IPPO": "PPO", "MAPPO": "PPO", "QMIX": "DQN"}.get(name, name)
    assert documented(parent, defaults) | documented(name, defaults, shared=False) == defaults
    assert any(f"`{name}`" in row[0] for row in rows(SECTIONS["Which agent"]))


def test_each_preset_has_stored_results_or_is_marked_as_not_run():
    listed = {
        (agent.strip("`"), preset.strip("`")): run_on != "not run"
        for agent, preset, _, run_on in rows(SECTIONS["Presets"])
    }
    run = {(type(t.agent).__name__, t.preset) for t in TASKS if Results().records(t, "jrl")}
    assert listed == {pair: pair in run for pair in PRESETS}


def test_the_learning_table_is_that_of_the_stored_results():
    page, results = (DOCS / "learning.md").read_text(), Results()
    assert results.with_tables(page) == page
    assert all(f"| {task.name} |" in page for task in TASKS if results.records(task, "jrl"))


@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_a_preset_has_only_settings_that_its_run_reads(name, preset):
    agent = AGENTS[name].preset(preset)
    discrete = isinstance(agent, DQN | PQN)
    action_spec = Discrete(2) if discrete else Box((1,), low=-1, high=1)
    agent.check_settings()
    ignored = agent.ignored_settings(action_spec, online=preset != "d4rl")
    assert not ignored.keys() & agent.presets()[preset].keys()


def test_a_preset_takes_further_settings_and_reaches_a_class_of_your_own():
    class Mine(PPO):
        pass

    agent = Mine.preset("atari", clip_epsilon=0.3)
    assert (type(agent), agent.epochs, agent.clip_epsilon) == (Mine, 3, 0.3)
    with pytest.raises(ValueError, match="PPO has no preset 'ataro', only 'classic_control', "):
        PPO.preset("ataro")
