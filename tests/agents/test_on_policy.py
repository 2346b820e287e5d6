"""What is particular to PPO and PQN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl import specs
from jrl.agents import PPO, PQN
from jrl.specs import Box, Discrete
from tests.agents.helpers import KEY, QUICK, weights_of


def test_ppo_learns_nested_actions():
    spec = {"gears": Discrete([2, 3]), "wheel": (Box((), low=-2, high=2),)}

    def step(state, action, key):
        reward = action["gears"].sum() - (action["wheel"][0] - 1) ** 2
        return state, state, reward, True, False

    env = jrl.envs.from_functions(lambda key: (jnp.int32(0),) * 2, step, Discrete(1), spec, 8)
    run = jrl.train(PPO(**QUICK, rollout_steps=16, epochs=4), env, steps=8_000, progress=False)
    action = run.policy(jnp.zeros(1, int), KEY)
    specs.check(spec, action, (1,))
    assert_array_equal(action["gears"], [[1, 2]])
    assert_allclose(action["wheel"][0], 1, atol=0.2)


def test_pqn_bootstraps_a_time_out_from_the_best_legal_action_and_an_ending_not_at_all():
    nets = jrl.Networks(q=Partial(jnp.asarray))  # The observation is the Q-values.
    state = jrl.agents.AgentState(nets, None, {}, 0, None)
    legal = np.array([[[1, 1]], [[1, 0]], [[1, 1]], [[1, 1]]], bool)
    after = {
        "observation": np.array([[[2.0, 4]], [[8, 100]], [[np.nan] * 2], [[6, 0]]], "f"),
        "reward": np.ones((4, 1), "f"),
        "done": np.array([[0], [1], [1], [0]], bool),
        "terminated": np.array([[0], [0], [1], [0]], bool),
        "action_mask": legal,
    }
    rollout = {"observation": np.zeros((4, 1, 2), "f"), "action_mask": legal, "next": after}
    samples = jax.jit(PQN(gamma=0.5, lmbda=0.5).prepare_rollout)(state, rollout)
    assert_allclose(samples["value_target"], [1 + 0.5 * (0.5 * 4 + 0.5 * 5), 5, 1, 4])


@pytest.mark.parametrize(
    ("shape", "dtype", "count"), [((10, 10, 4), bool, 2), ((36, 36, 4), "B", 4)]
)
def test_layer_norm_reaches_each_layer_of_a_cnn(shape, dtype, count):
    weights = weights_of(PQN.preset("minatar"), Box(shape, dtype), Discrete(3))["q"]
    assert sum(name.endswith(".scale") for name in weights) == count
