"""MuJoCo Playground: the contract of every adapter, and its real physics.

Only the control suite is used. The other tasks would download their robots.
"""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from ml_collections import ConfigDict
from mujoco_playground import MjxEnv, State, registry
from mujoco_playground._src import mjx_env
from numpy.testing import assert_allclose, assert_array_equal

from jrl import collectors, envs
from jrl.specs import Box
from tests.envs import test_contract as contract
from tests.envs import toys
from tests.envs.adapted import N

KEY = jax.random.key(0)


@pytest.fixture(scope="module", autouse=True)
def _no_download():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mjx_env, "ensure_menagerie_exists", lambda: pytest.fail("it would download"))
        yield


@pytest.fixture(scope="module")
def cartpole():
    return registry.load("CartpoleBalance", config_overrides={"impl": "jax"})


class Counter(MjxEnv):
    """Counts steps without physics, and ends at `end`. It is paid the mass of a model's body."""

    action_size, mj_model, xml_path = 1, None, ""

    def __init__(self, model, end=99, privileged=False, **config):
        config = {"ctrl_dt": 1, "sim_dt": 1, "episode_length": toys.LIMIT} | config
        super().__init__(ConfigDict(config))
        self._mjx_model, self.end, self.privileged = model, end, privileged

    @property
    def mjx_model(self):
        return self._mjx_model

    def observe(self, data):
        return {"state": data[:1], "privileged_state": data} if self.privileged else data

    def reset(self, rng):
        data, zero = jnp.array([0, jax.random.uniform(rng)]), jnp.zeros(())
        return State(data, self.observe(data), zero, zero, {"reward": zero, "pose": data}, {})

    def step(self, state, action):
        data, mass = state.data.at[0].add(1), self.mjx_model.body_mass[1]
        state.metrics["reward"] = data[0]
        done = jnp.float32(data[0] == self.end)
        return state.replace(data=data, obs=self.observe(data), reward=mass, done=done)

    def render(self, trajectory):
        return [np.full((4, 5, 3), state.data[0], np.uint8) for state in trajectory]


@pytest.fixture(scope="module")
def counter(cartpole):
    return envs.from_playground(Counter(cartpole.mjx_model), N, reset_period=toys.LIMIT)


@pytest.mark.parametrize("promise", contract.promises(), ids=lambda f: f.__name__)
def test_contract(promise, counter):
    promise(counter)


def heavier(model, keys):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, (), float, 2, 3))(keys)
    in_axes = jax.tree.map(lambda x: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), in_axes


def test_real_physics_is_mujocos_own_with_each_copys_model(cartpole):
    env = envs.from_playground("CartpoleBalance", 2, randomize=heavier, episode_length=2)
    assert env.action_spec == Box((1,), low=-1, high=1)
    start = collectors.start(env, KEY)
    state, batch = collectors.collect(env, None, start, 2)
    (first, drawn, _), batch = jax.device_get((start.env.copies, batch))
    (mass,), after = drawn.values(), batch["next"]
    model = copy.copy(cartpole.mj_model)
    model.body_mass[:] = mass[1]
    data = mujoco.MjData(model)
    data.qpos, data.qvel = first.data.qpos[1], first.data.qvel[1]
    for t in range(2):
        data.ctrl = batch["action"][t, 1]
        mujoco.mj_step(model, data, cartpole.n_substeps)
        assert_allclose(after["observation"][t, 1, -2:], data.qvel, atol=1e-5)
    assert (after["reward/upright"] > 0.9).all()
    assert_array_equal(after["truncated"], [[0, 0], [1, 1]])
    assert not after["terminated"].any()
    assert (state.observation[:, 0] != batch["observation"][0, :, 0]).all()


def test_each_episode_draws_its_own_physics(cartpole):
    task = Counter(cartpole.mjx_model)
    env = envs.from_playground(task, N, randomize=heavier, reset_period=toys.LIMIT)
    reward = np.array(collectors.rollout(env, None, KEY, 9)["next"]["reward"]).reshape(3, 3, N)
    assert (reward == reward[:, :1]).all()
    assert len(np.unique(reward)) == 3 * N
    assert ((reward >= 2) & (reward <= 3)).all()
    assert task.mjx_model is cartpole.mjx_model


def test_a_held_action_stops_at_an_ending_and_privileged_state_is_the_critics(cartpole):
    task = Counter(cartpole.mjx_model, 3, True, action_repeat=2, episode_length=4)
    env = envs.from_playground(task)
    assert env.observation_spec == {"state": Box((1,)), "critic_only": Box((2,))}
    assert env.info_keys == ("env_reward",)
    state, batch = collectors.collect(env, None, collectors.start(env, KEY), 3)
    found = [
        batch["next"][key][:, 0] for key in ("reward", "env_reward", "terminated", "truncated")
    ]
    assert_array_equal(found, [[2, 1, 2], [2, 3, 2], [0, 1, 0], [0, 0, 0]])
    assert_array_equal(env.render(state.env), np.full((4, 5, 3), 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"impl": "warp"}, "only with 'jax'"), ({"randomize": True}, "no randomiser for Cartpole")],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        envs.from_playground("CartpoleBalance", **options)


@pytest.mark.parametrize("options", [{}, {"impl": "jax"}])
def test_a_task_that_has_no_choice_of_implementation_loads(options, cartpole, monkeypatch):
    def load(name, config_overrides):  # The real one's meshes would have to be downloaded.
        task = Counter(cartpole.mjx_model)
        MjxEnv.__init__(task, registry.get_default_config(name), config_overrides)
        return task

    monkeypatch.setattr(registry, "load", load)
    assert "impl" not in registry.get_default_config("AeroCubeRotateZAxis")
    env = envs.from_playground("AeroCubeRotateZAxis", episode_length=9, **options)
    assert envs.describe(env)["env"] == "AeroCubeRotateZAxis"
