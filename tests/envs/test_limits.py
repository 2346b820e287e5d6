"""Numbers at the edge: bounds that round, NaN, settings out of range and long episodes."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax._src import xla_bridge

from jrl import collectors, envs
from jrl.envs.adapters import RunningReturn
from jrl.specs import Box
from tests.envs import toys
from tests.envs.adapted import host_counter, jax_counter
from tests.envs.test_check import jax_env

KEY = jax.random.key(0)


def echo(space):
    return lambda: toys.Echo(space)


def deaf(**options):
    """A JAX env that scores every action alike."""
    spec = Box((2,), low=-1, high=1)
    return envs.from_functions(
        lambda key: ((), jnp.zeros(2)),
        lambda state, action, key: ((), jnp.zeros(2), 1.0, False, False),
        spec,
        spec,
        2,
        **options,
    )


@pytest.mark.parametrize("vector", [False, True])
def test_an_action_on_a_rounded_bound_is_inside_the_simulators_space(vector):
    make = echo(spaces.Box(-0.1, 0.1, (2,), np.float64))  # Echo asserts that it is.
    env = envs.from_gymnasium(
        gymnasium.vector.SyncVectorEnv([make]) if vector else make, check=True
    )
    _, next_, _ = env.step(env.reset(KEY)[0], np.array([[-5, 5]], "f"))
    np.testing.assert_array_equal(next_["observation"], np.float32([[-0.099999994, 0.099999994]]))


@pytest.mark.parametrize(("low", "high"), [(-0.1, 0.1), (0.7, np.pi), (-1, 1 / 3), (0, 1e300)])
def test_an_actions_bounds_are_the_widest_inside_its_space(low, high):
    box = Box((1,), np.float64, low, high)
    host = envs.from_gymnasium(echo(spaces.Box(low, high, (1,), np.float64)))
    pure = envs.from_functions(
        lambda key: ((), np.zeros(1)), lambda s, a, key: (s, a, 0, False, False), box, box
    )
    assert host.action_spec == pure.action_spec
    ours = host.action_spec.low[0], host.action_spec.high[0]
    assert float(np.nextafter(ours[0], -np.inf, dtype="f")) < low <= float(ours[0])
    if high < 1e38:
        assert float(ours[1]) <= high < float(np.nextafter(ours[1], np.inf, dtype="f"))
    else:
        assert ours[1] == np.inf


def test_a_space_of_one_number_gets_that_number():
    env = envs.from_gymnasium(echo(spaces.Box(0.1, 0.1, (1,), np.float64)))  # Echo asserts it.
    _, next_, _ = env.step(env.reset(KEY)[0], np.zeros((1, 1), "f"))
    assert next_["observation"] == np.float32(0.1)


def test_an_integer_box_rounds_its_bounds_inwards():
    assert Box((), np.int32, 0.5, 2.5) == Box((), np.int32, 1, 2)
    assert Box((), np.int32, -2.5, -0.5) == Box((), np.int32, -2, -1)
    with pytest.raises(ValueError, match="'low' is NaN"):
        Box((), np.int32, np.nan)


def test_a_nan_action_never_reaches_a_host_simulator():
    env = envs.RescaleAction(envs.from_gymnasium(echo(spaces.Box(-2, 2, (2,))), 2))
    state, *_ = env.step(env.reset(KEY)[0], np.zeros((2, 2), "f"))
    with pytest.raises(ValueError, match=r"'action' is NaN at step 1, in envs \[1\]"):
        env.step(state, np.array([[0, 0], [0, np.nan]], "f"))


def test_a_nan_action_earns_nothing_in_a_jax_env():
    env, action = envs.ClipReward(deaf()), jnp.array([[0, 0], [0, jnp.nan]])
    state, _ = env.reset(KEY)
    with pytest.raises(ValueError, match=r"'action' is NaN, in envs \[1\]"):
        env.step(state, action)
    next_ = jax.jit(env.step)(state, action)[1]
    np.testing.assert_array_equal([next_["reward"], next_["raw_reward"]], [[1, np.nan]] * 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="'action' holds nan"):
        jax.block_until_ready(jax.jit(deaf(check=True).step)(state.inner, action))


def test_checks_need_no_cpu_backend_while_the_env_is_valid(monkeypatch):
    def local_devices(*args, backend=None, **kwargs):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return real(*args, backend=backend, **kwargs)

    real = xla_bridge.local_devices
    monkeypatch.setattr(xla_bridge, "local_devices", local_devices)
    batch = collectors.rollout(jax_env(jnp.ones(2), check=True), None, KEY, 3)
    assert batch["next"]["observation"]["arm"].all()
    faulty = jax_env(jnp.full(2, 2.0), check=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="JAX_PLATFORMS"):
        jax.block_until_ready(collectors.rollout(faulty, None, KEY, 3))
    with pytest.raises(ValueError, match=r"observation.arm' holds 2.0"):
        envs.check(faulty)


@pytest.mark.parametrize(
    ("transform", "settings", "message"),
    [
        (envs.ClipReward, (np.inf, np.inf), "a finite reward between"),
        (envs.ClipReward, (np.nan, 1), "low <= high"),
        (envs.ClipReward, (None, 1), "'low' is None"),
        (envs.RescaleAction, (0, [1, 2]), r"'high' is \[1, 2\]"),
        (envs.RescaleAction, (1, 1 + 1e-12), "low < high in float32"),
        (envs.RescaleAction, (-3e38, 3e38), "low < high in float32"),
        (envs.StepLimit, (2**31,), "'steps' is 2147483648; expected at most 2147483647"),
        (envs.StepLimit, (2.5,), "'steps' is 2.5"),
        (envs.FrameStack, (0,), "'frames' is 0"),
    ],
)
def test_a_setting_outside_its_range_is_refused(transform, settings, message):
    with pytest.raises(ValueError, match=message):
        transform(deaf(), *settings)


def test_bounds_too_far_apart_to_rescale_are_refused():
    most = np.finfo(np.float32).max
    with pytest.raises(ValueError, match="needs finite bounds"):
        envs.RescaleAction(envs.from_gymnasium(echo(spaces.Box(-most, most))))


@pytest.mark.parametrize(("make", "limit"), [(host_counter, 2**31 + 1), (jax_counter, 2**31 - 1)])
def test_a_very_long_step_limit_is_kept(make, limit):
    env = envs.StepLimit(make(1), limit)
    state, _ = env.reset(KEY)
    state, flags = state._replace(own=state.own + (limit - 2)), []
    for _ in range(2):
        state, next_, _ = env.step(state, np.zeros(1, int))
        flags.append(bool(next_["truncated"][0]))
    assert flags == [False, True]


@pytest.mark.parametrize("xp", [np, jnp])
def test_an_episodes_length_never_wraps(xp):
    running = RunningReturn.zero(2, xp)._replace(length=xp.array([2**31 - 2, 2**31 - 1], np.int32))
    _, totals = running.after(xp.ones(2, "f"), xp.zeros(2, bool), xp)
    np.testing.assert_array_equal(totals["episode_length"], np.full(2, 2**31 - 1, "i"), strict=True)


@pytest.mark.parametrize("make", [host_counter, jax_counter])
def test_an_episodes_return_never_stalls(make):
    env = envs.EpisodeStatistics(make(1, limit=100))
    state, _ = env.reset(KEY)
    state = state._replace(own=state.own._replace(total=state.own.total + 2**30))
    for _ in range(16):  # The rewards count up, and each is under half of float32's step here.
        state, next_, _ = env.step(state, np.zeros(1, int))
    assert next_["episode_return"] == np.float32(2**30 + 136) == 2**30 + 128


def test_an_infinite_return_stays_infinite():
    running = RunningReturn.zero(1, jnp)
    for reward in (-np.inf, 1.0):
        running, totals = running.after(jnp.full(1, reward), jnp.zeros(1, bool), jnp)
    assert totals["episode_return"] == -np.inf


def test_a_host_envs_state_always_fits_jaxs_integers():
    env = host_counter(1)
    env.reset(KEY)
    state = env._calls = 2**31 - 1
    for _ in range(2):
        state, next_, _ = env.step(jnp.asarray(state), np.zeros(1, int))
    assert next_["reward"] == 2
