"""Wrappers of the user's own, and `MapObservation`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrl
from jrl import collectors, envs
from jrl.specs import Box, Discrete
from tests.envs.adapted import host_counter, jax_counter, jax_gate, stopping

KEY = jax.random.key(0)


class Bonus(envs.Wrapper):
    """Adds the number of episodes that have ended, times `amount`."""

    amount: float = 1.0

    def start(self, key, observation, earlier):
        return self.xp.zeros(self.num_envs, "f"), observation

    def after_step(self, own, next_, observation):
        reward = next_["reward"] + self.amount * own
        return own + next_["done"], next_ | {"reward": reward}, observation


@pytest.fixture(scope="module", params=[host_counter, jax_counter], ids=["host", "jax"])
def env(request):
    return request.param(2)


def rollout(env):
    return jax.device_get(collectors.rollout(env, stopping(2, 0), KEY, 6))


def test_a_wrapper_keeps_a_state_and_the_envs_description(env):
    wrapped = Bonus(env, 10)
    np.testing.assert_array_equal(rollout(wrapped)["next"]["reward"][:, 0], [1, 2, 11, 12, 21, 22])
    assert envs.describe(wrapped) == envs.describe(env) | {
        "transforms": [{"Bonus": {"amount": 10}}]
    }
    evaluated = envs.for_evaluation(envs.NormalizeReward(wrapped), None)
    assert envs.describe(evaluated) == envs.describe(wrapped)


@pytest.mark.parametrize("flag", ["terminated", "truncated", "done"])
def test_an_episode_that_a_wrapper_ends_starts_again(env, flag):
    class Ending(Bonus):
        def after_step(self, own, next_, observation):
            next_[flag] = next_[flag] | (next_["observation"][:, 0] >= 2)
            return super().after_step(own, next_, observation)

    def run(env):
        return jax.device_get(collectors.rollout(env, lambda *_: jnp.zeros(2, int), KEY, 6))

    found, limited = run(Ending(env, 10)), run(Bonus(envs.StepLimit(env, 2), 10))
    ends = np.array([[False] * 2, [True] * 2] * 3)
    np.testing.assert_array_equal(found["observation"][..., 0], limited["observation"][..., 0])
    np.testing.assert_array_equal(found["next"]["reward"], limited["next"]["reward"])
    np.testing.assert_array_equal(found["next"]["done"], ends)
    np.testing.assert_array_equal(found["next"]["terminated"], ends & (flag == "terminated"))
    np.testing.assert_array_equal(found["next"]["truncated"], ends & (flag != "terminated"))


def test_final_and_first_observations_are_both_mapped(env):
    mapped = envs.MapObservation(env, lambda x: {"late": x[0] > 1, "twice": 2 * x, "same": x})
    spec = {"late": Box((), bool), "twice": Box((2,)), "same": env.observation_spec}
    assert mapped.observation_spec == spec
    envs.check(mapped, steps=4)
    raw, seen = (collectors.rollout(x, lambda *_: jnp.array([1, 0]), KEY, 6) for x in (env, mapped))
    for before, after in ((raw, seen), (raw["next"], seen["next"])):
        np.testing.assert_array_equal(after["observation"]["twice"], 2 * before["observation"])


def test_a_declared_spec_is_kept_or_refused(env):
    mapped = envs.MapObservation(env, lambda x: x[0], Discrete(9))
    assert mapped.observation_spec == Discrete(9)
    assert mapped.reset(KEY)[1].dtype == np.int32
    with pytest.raises(ValueError, match=r"'spec' is Box\(\(3,\)"):
        envs.MapObservation(env, lambda x: x, Box((3,)))


def test_wrappers_are_equal_only_if_they_compute_the_same():
    inner, factor = jax_counter(), np.ones(2, "f")

    def scaled():
        return envs.MapObservation(inner, lambda x: x * factor)

    before = scaled()
    assert len({before, scaled()}) == len({Bonus(inner, factor[0]), Bonus(inner, factor[0])}) == 1
    factor[1] = 2
    assert scaled() != before
    assert Bonus(inner, jnp.array(1.0)) != Bonus(inner, jnp.array(2.0))


def test_a_run_does_not_resume_with_an_edited_function(tmp_path):
    def train(order):
        env = envs.MapObservation(envs.from_gymnasium("CartPole-v1"), lambda x: x[order])
        agent = jrl.agents.A2C(hidden=(), rollout_steps=4)
        return jrl.train(agent, env, steps=4, directory=tmp_path, progress=False)

    train([0, 2])
    assert train([0, 2]).policy(jnp.ones((5, 2))).shape == (5,)
    with pytest.raises(ValueError, match="'MapObservation"):
        train([2, 0])


def test_a_policy_refuses_an_env_without_its_map_though_the_specs_fit(tmp_path):
    plain = envs.from_gymnasium("CartPole-v1")
    env = envs.MapObservation(envs.from_gymnasium("CartPole-v1"), np.negative)
    train = functools.partial(jrl.train, jrl.agents.A2C(hidden=(), rollout_steps=4), env, steps=4)
    for policy in (train(directory=tmp_path).policy, jrl.training.load_policy(tmp_path)):
        assert jrl.evaluate(policy, env, episodes=1) > 0
        with pytest.raises(ValueError, match="trained with 1 MapObservation, and the env has 0"):
            jrl.evaluate(policy, plain)
    with pytest.raises(ValueError, match="trained with 1 MapObservation"):
        train(evaluation=jrl.training.Evaluation(plain), on_report=lambda row, run: 1 / 0)


def test_what_evaluation_or_masks_would_miss_is_refused():
    inner = jax_counter()
    with pytest.raises(ValueError, match="MapObservation cannot go around NormalizeObservation"):
        envs.MapObservation(envs.StepLimit(envs.NormalizeObservation(inner), 5), abs)
    with pytest.raises(ValueError, match="Bonus cannot go around ClipReward"):
        Bonus(envs.ClipReward(inner))
    with pytest.raises(ValueError, match="drops 'action_mask'"):
        envs.MapObservation(jax_gate(), lambda x: x["observation"])
    with pytest.raises(ValueError, match="adds 'action_mask'"):
        envs.MapObservation(inner, lambda x: {"action_mask": x > 0})
    with pytest.raises(ValueError, match="changes the choices"):
        type("Few", (envs.Wrapper,), {"changed_specs": lambda _: {"action_spec": Discrete(1)}})(
            jax_gate()
        )
    with pytest.raises(ValueError, match="read-only"):
        envs.MapObservation(host_counter(), lambda x: np.negative(x, out=x))
    with pytest.raises(TypeError, match="overrides 'reset'"):
        type("Mine", (envs.Wrapper,), {"reset": None})
