"""The quick tests of agents, which `make test` runs. `tests/agents/` has the slow ones."""

import jax
import pytest
from numpy.testing import assert_allclose

import jrl
from jrl.agents import DQN, SAC, static, traced
from jrl.specs import Box, Discrete
from tests.agents import tiny
from tests.agents.helpers import AGENTS, KEY, QUICK


def test_dqn_finds_the_true_values_in_a_loop_of_ones_own():
    agent, batch = DQN(**QUICK, tau=0.1), tiny.dataset(True)[:64]

    def step(state, progress):
        return agent.update(state, batch, KEY, progress)[0], None

    state = agent.init(KEY, Box((2,)), Discrete(2))
    state, _ = jax.lax.scan(step, state, jax.numpy.linspace(0, 1, 500))
    assert agent.policy(state)(tiny.STATES).tolist() == tiny.BEST_CHOICES
    assert_allclose(state.nets.q(tiny.STATES).max(-1), tiny.BEST_VALUES, atol=0.02)


@pytest.mark.parametrize("kind", AGENTS.values())
def test_defaults_and_presets_are_within_their_ranges_and_others_are_not(kind):
    for agent in (kind(), *map(kind.preset, kind.presets())):
        agent.check_settings()
    with pytest.raises(ValueError, match="'gamma' is 99"):
        kind(gamma=99).check_settings()


def test_a_subclass_changes_a_default_however_it_is_written():
    class Bare(SAC):
        gamma = 0.9
        hidden = (8,)

    class Annotated(SAC):
        tau: float = 0.1
        num_critics: int = static(3)

    class Mixin:
        batch_size = 7

    class All(Mixin, Bare, Annotated):
        pass

    agent = All()
    found = agent.gamma, agent.hidden, agent.tau, agent.num_critics, agent.batch_size
    assert found == (0.9, (8,), 0.1, 3, 7)
    assert SAC().gamma == 0.99
    # Each is still static or traced, and has its range and its needs.
    assert len(jax.tree.leaves(agent)) == len(jax.tree.leaves(SAC()))
    with pytest.raises(ValueError, match="'num_critics' is 0"):
        All(num_critics=0).check_settings()
    assert "hidden" in All(networks=jrl.Networks()).ignored_settings(Box((1,)), online=True)


def test_a_setting_of_ones_own_has_its_range_and_its_needs():
    class Mine(DQN):
        bonus: float = traced(0.5, (0, 1, "(]"), needs="env")

    with pytest.raises(ValueError, match="'bonus' is 0; expected a number above 0 and at most 1"):
        Mine(bonus=0).check_settings()
    with pytest.raises(ValueError, match="'bonus' would be ignored, since there is no env"):
        jrl.train(Mine(bonus=1), tiny.dataset(True), steps=1)


def test_agents_that_act_differently_do_not_share_a_program():
    class Mine(DQN):
        pass

    agents = [DQN(), Mine(), DQN(double_dqn=False), DQN(n_step=3)]
    assert len(set(map(jax.tree.structure, agents))) == len(set(agents)) == len(agents)
