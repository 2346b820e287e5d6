"""JaxMARL: the contract of every adapter, and its real envs."""

import functools

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
import pytest
from jaxmarl.environments import MultiAgentEnv, spaces
from jaxmarl.wrappers.baselines import LogWrapper
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl import collectors, envs, specs
from jrl.specs import Box, Discrete
from tests.envs import test_contract as contract
from tests.envs import toys
from tests.envs.adapted import N

KEY = jax.random.key(0)


class Counter(MultiAgentEnv):
    """`toys.Counter`. JaxMARL has one flag for both kinds of ending."""

    max_steps = toys.LIMIT

    def __init__(self):
        super().__init__(1)
        self.action_spaces = {"agent_0": spaces.Discrete(2)}

    def reset(self, key):
        state = jnp.array([0, jax.random.uniform(key)])
        return {"agent_0": state}, state

    def step_env(self, key, state, actions):
        state, ended = state.at[0].add(1), actions["agent_0"] == 1
        done = {"agent_0": ended, "__all__": ended | (state[0] >= self.max_steps)}
        return (
            {"agent_0": state},
            state,
            {"agent_0": state[0]},
            done,
            {"t": state[:1] * jnp.arange(3)},
        )


@pytest.fixture(scope="module")
def counter():
    return envs.from_jaxmarl(Counter(), N, info_keys=("t",))


PROMISES = contract.promises(counters=True)
PROMISES.remove(contract.test_an_ending_is_not_a_time_out)  # It has an ending at the very limit.


@pytest.mark.parametrize("promise", PROMISES, ids=lambda f: f.__name__)
def test_contract(promise, counter):
    promise(counter)


def test_only_an_ending_at_the_limit_is_taken_for_a_time_out(counter):
    next_ = contract.rollout(counter, 1, 2, 3, 0)["next"]
    assert_array_equal(next_["terminated"].T, [[1] * 6, [0, 1] * 3, [0] * 6, [0] * 6])
    assert_array_equal(next_["truncated"].T, [[0] * 6, [0] * 6, [0, 0, 1] * 2, [0, 0, 1] * 2])


def test_info_of_each_agent_is_averaged(counter):
    assert_array_equal(contract.idle(counter)["next"]["t"].T, [[1, 2, 3] * 2] * N)


def test_steps_are_jaxmarls_own_up_to_the_final_observation():
    raw = jaxmarl.make("MPE_simple_speaker_listener_v4", max_steps=1)
    env = envs.from_jaxmarl(raw, 2)
    assert env.action_spec == {"listener_0": Discrete(5), "speaker_0": Discrete(3)}
    state, _ = jax.jit(env.reset)(KEY)
    theirs, action = state.copies[0][0], specs.sample(env.action_spec, KEY, (2,))
    ours, step = jax.jit(env.step), jax.jit(jax.vmap(raw.step_env, (None, 0, 0)))
    for _ in range(2):
        state, next_, _ = ours(state, action)
        seen, theirs, reward, done, _ = step(KEY, theirs, action)
        for name in raw.agents:
            assert_allclose(next_["observation"][name], seen[name], rtol=1e-6)
            assert_allclose(next_["agents"][name]["reward"], reward[name], rtol=1e-6)
        assert_array_equal(next_["truncated"], done["__all__"])
    assert next_["truncated"].all()
    assert not next_["terminated"].any()


def test_smax_has_masks_a_global_state_and_agents_that_die():
    env = envs.from_jaxmarl("HeuristicEnemySMAX", 2, num_allies=2, num_enemies=2)
    assert isinstance(env.observation_spec["state"], Box)
    assert envs.describe(env)["env"] == "HeuristicEnemySMAX"
    batch = jax.device_get(collectors.rollout(env, None, KEY, 100))
    agents = batch["next"]["agents"]
    assert not all(own["active"].all() for own in agents.values())
    for name, own in agents.items():
        legal = batch["action_mask"][name]
        assert np.take_along_axis(legal, batch["action"][name][..., None], -1).all()
        assert (legal.sum(-1)[~own["active"]] == 1).all()  # The dead can only stand still.
    for agent in (jrl.agents.MAPPO(team_reward=True), jrl.agents.QMIX(warmup_steps=0)):
        fit = functools.partial(jrl.training.fit, agent, env, steps=256, reports=1)
        assert "episode_return" in jax.eval_shape(fit, KEY).metrics


def test_what_cannot_be_adapted_is_refused():
    with pytest.raises(TypeError, match="Leave JaxMARL's wrappers out"):
        envs.from_jaxmarl(LogWrapper(Counter()))
    with pytest.raises(ValueError, match="only be given with an id"):
        envs.from_jaxmarl(Counter(), max_steps=3)
    with pytest.raises(ValueError, match=r"info\['won'\] is missing"):
        collectors.rollout(envs.from_jaxmarl(Counter(), info_keys=("won",)), None, KEY, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_mabrax_times_out_with_its_true_final_observation():
    from brax import envs as brax
    from jaxmarl.environments.mabrax.mabrax_env import MABraxEnv

    class Clock(brax.Env):
        """Stands in for the physics, inside Brax's and MABrax's own wrappers."""

        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return brax.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            return state.replace(obs=state.obs + 1, done=(action[0] > 0).astype(float))

    brax.register_environment("clock", lambda backend: Clock())
    mapping = {"agent_0": jnp.array([0])}
    team = MABraxEnv("clock", 2, agent_obs_mapping=mapping, agent_action_mapping=mapping)

    def policy(observation, key):  # The second copy ends in the very step of its time limit.
        return {"agent_0": observation["agent_0"] * jnp.array([[0.0], [1.0]])}

    next_ = collectors.rollout(envs.from_jaxmarl(team, 2), policy, KEY, 4)["next"]
    assert_array_equal(next_["observation"]["agent_0"][..., 0].T, [[1, 2, 1, 2]] * 2)
    assert_array_equal(next_["truncated"].T, [[0, 1, 0, 1], [0] * 4])
    assert_array_equal(next_["terminated"].T, [[0] * 4, [0, 1, 0, 1]])
