import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jrl import collectors, envs
from jrl.specs import Box, Discrete
from tests.envs import toys
from tests.envs.adapted import host_counter

KEY = jax.random.key(0)
FAULTS = [
    (
        {"arm": {"angle": np.zeros(2)}},
        "'observation.arm.angle' has dtype float64; expected float32",
    ),
    ({"arm": {"angle": np.array([0, 2], "f")}}, "'observation.arm.angle' holds 2.0 .* -1.0 to 1.0"),
    ({"gear": 0}, "'observation.gear' holds 0; expected 1 to 3"),
    ({"gear": 1.0}, "'observation.gear' has dtype float64; expected int64"),
    ({"horn": 1}, "'observation.horn' is not in the spec"),
    ({"reward": np.nan}, "'next.reward' is nan; expected one finite number"),
    ({"terminated": 0.0}, "'next.terminated' has dtype float64; expected bool"),
]


def scripted(changes, **options):
    return envs.from_gymnasium(toys.Scripted, 2, **options, **changes)


def test_a_valid_nested_env_passes_with_checks_on():
    batch = collectors.rollout(scripted({}, check=True), None, KEY, 2)
    assert not batch["next"]["observation"]["gear"].any()


@pytest.mark.parametrize(("changes", "message"), FAULTS)
def test_faults_are_seen_before_any_cast(changes, message):
    with pytest.raises(ValueError, match=message):
        collectors.rollout(scripted(changes, check=True), None, KEY, 2)
    env = envs.StepLimit(scripted(changes), 5)
    with pytest.raises(ValueError, match=message):
        envs.check(env)
    assert collectors.rollout(env, None, KEY, 2)["action"].shape == (2, 2)  # Checks are off again.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arm": {"angle": np.zeros(1, "f")}}, r"'observation.arm.angle' has shape \(1,\)"),
        ({"arm": {}}, "'observation.arm.angle' is missing"),
        ({"gear": 1.5}, "'observation.gear' holds 0.5, which does not fit int32"),
        ({"arm": {"angle": np.full(2, 1e300)}}, "holds 1e.300, which does not fit float32"),
        ({"reward": [1.0, 2.0]}, "'next.reward' is .* expected one number"),
        ({"terminated": np.nan}, "'next.terminated' is .* expected one flag"),
        ({"reward": None}, "'next.reward' is .* expected one number"),
    ],
)
def test_what_would_corrupt_a_batch_is_always_caught(changes, message):
    with pytest.raises(ValueError, match=message):
        collectors.rollout(scripted(changes), None, KEY, 2)


def test_checks_reach_into_workers():
    changes, message = FAULTS[0]
    with scripted(changes, workers=1) as env, pytest.raises(RuntimeError, match=message):
        envs.check(env)


def test_checks_cover_actions():
    env = host_counter(1, check=True)
    with pytest.raises(ValueError, match=r"'action' holds 2 at \[0\]; expected 0 to 1"):
        env.step(env.reset(KEY)[0], np.array([2]))


def jax_env(value, **options):
    def reset(key):
        return (), {"arm": jnp.zeros(2, value.dtype)}

    def step(state, action, key):
        return (), {"arm": value}, 0.0, False, False

    return envs.from_functions(reset, step, {"arm": Box((2,), high=1)}, Discrete(2), **options)


def test_a_jax_env_is_checked_before_any_cast():
    with pytest.raises(ValueError, match=r"'observation.arm' has dtype int32; expected float32"):
        envs.check(jax_env(jnp.zeros(2, int)))
    with pytest.raises(ValueError, match=r"'next.observation.arm' holds 2.0"):
        envs.check(jax_env(jnp.full(2, 2.0)))


def test_a_jax_env_is_checked_inside_the_scan():
    batch = collectors.rollout(jax_env(jnp.ones(2), check=True), None, KEY, 2)
    assert batch["next"]["observation"]["arm"].all()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"observation.arm' holds 2.0"):
        jax.block_until_ready(
            collectors.rollout(jax_env(jnp.full(2, 2.0), check=True), None, KEY, 2)
        )


def test_an_env_that_restarts_unannounced_is_caught():
    class Jumpy(envs.Env):
        num_envs, jittable = 1, False
        observation_spec, action_spec = Box(), Discrete(2)

        def reset(self, key):
            return (), np.zeros(1, "f")

        def step(self, state, action, truncate=None):
            flags = dict.fromkeys(("terminated", "truncated", "done"), np.zeros(1, bool))
            one = np.ones(1, "f")
            return (), {"observation": one, "reward": one, **flags}, np.zeros(1, "f")

    with pytest.raises(ValueError, match=r"'next.observation' is \[1.\] within an episode"):
        envs.check(Jumpy())


@pytest.mark.parametrize("team", [False, True])
def test_nan_is_no_flag_in_a_jax_env(team):
    def own(value):
        return {"solo": value} if team else value

    def step(state, action, key):
        return (), own(0.0), own(1.0), own(jnp.nan), False

    env = envs.from_functions(lambda key: ((), own(0.0)), step, own(Box()), own(Box()), team=team)
    assert np.isnan(collectors.rollout(env, None, KEY, 2)["next"]["reward"]).all()
    if not team:
        with pytest.raises(ValueError, match="NaN as 'terminated'"):
            env.step(env.reset(KEY)[0], np.zeros(1, "f"))
