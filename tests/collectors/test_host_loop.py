"""The loop around a host env: its transfers, its threads, and actions that are NaN."""

import gc
import sys
import threading

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_array_equal

import jrl
from jrl._common import transfer as _transfer
from jrl.collectors import _host_loop

KEY = jax.random.key(0)


def test_any_dtypes_and_shapes_cross_as_one_array_bit_for_bit():
    random = np.random.default_rng(0)
    dtypes = [bool, np.uint8, np.int16, np.float16, jnp.bfloat16, np.int32, np.float32]
    tree = {
        f"{np.dtype(dtype)}{shape}": (100 * random.random(shape) - 20).astype(int).astype(dtype)
        for dtype in dtypes
        for shape in [(1,), (0, 2), (3,), (3, 3)]
    }
    tree["odd"] = (np.array([np.nan, -np.inf, -0.0], "f"), None, np.array(7, np.int32))
    there_and_back = jax.jit(lambda x: _transfer.pack_on_device(_transfer.unpack_on_device(x)))
    packed = there_and_back(_transfer.pack_on_host(tree, _transfer.Packing.of(tree)))
    assert len(jax.tree.leaves(packed)) == 1

    def summary(x):
        return x.dtype, x.shape, x.tobytes()

    assert jax.tree.map(summary, _transfer.unpack_on_host(packed)) == jax.tree.map(summary, tree)


def test_a_step_makes_one_upload_and_one_download(monkeypatch):
    calls, act = [], _host_loop._act_packed

    def counted(*arguments):
        result = act(*arguments)
        uploads = sum(isinstance(x, np.ndarray) for x in jax.tree.leaves(arguments))
        calls.append((uploads, len(jax.tree.leaves(result))))
        return result

    def policy(weight, observation, key, action_mask):
        action = jax.random.categorical(key, jnp.where(action_mask, weight, -jnp.inf))
        return {"action": action, "value": observation * weight, "seen": action_mask}

    monkeypatch.setattr(_host_loop, "_act_packed", counted)
    monkeypatch.setattr(_transfer, "is_worth_packing", lambda arrays: True)
    env = jrl.envs.from_gymnasium("Taxi-v4", num_envs=3)
    batch = jrl.collectors.rollout(env, Partial(policy, np.float32(2)), KEY, 5)
    assert calls == [(1, 1)] * 5
    assert_array_equal(batch["value"], 2 * batch["observation"])
    assert_array_equal(batch["seen"], batch["action_mask"])
    assert_array_equal(batch["action_mask"][1:], batch["next"]["action_mask"][:-1])


def test_a_thread_that_runs_ahead_keeps_the_callers_precision():
    def policy(observation, key):
        lowered = jax.default_matmul_precision.value == "bfloat16"
        return {"action": jnp.zeros(1, int), "lowered": jnp.full(1, lowered)}

    env = jrl.envs.from_gymnasium("CartPole-v1")
    collector = jrl.collectors.Collector(env, policy, KEY, 2, max_lag=1)
    with collector, jax.default_matmul_precision("bfloat16"):
        assert next(collector)["lowered"].all()


def test_a_nan_action_names_its_step_and_the_observation():
    def dying():
        readings = iter([1.0, 1.0, np.nan])
        env = gymnasium.make("Pendulum-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda x: x * next(readings), None)

    with pytest.raises(FloatingPointError, match=r"step 3 of env 0.*'observation' is not finite"):
        jrl.collectors.rollout(jrl.envs.from_gymnasium(dying), lambda x, key: x[:, :1], KEY, 5)


def watched(on_step):
    def make():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), on_step)

    return jrl.envs.from_gymnasium(make)


def wide(weight, observation, key):
    """Large enough for XLA to hand its product to other threads."""
    hidden = jnp.tanh((observation.sum() * weight) @ weight)
    return jax.random.bernoulli(key, jax.nn.sigmoid(hidden.mean()), (1,)).astype(int)


@pytest.mark.parametrize("width", [2, 512])
def test_a_long_rollout_is_its_single_steps_and_stays_on_the_callers_thread(width):
    threads, policy = set(), Partial(wide, jax.random.normal(KEY, (width, width)))
    env = watched(lambda reward: threads.add(threading.get_ident()) or reward)
    whole = jrl.collectors.rollout(env, policy, KEY, 40)
    collector = jrl.collectors.Collector(env, policy, KEY, 1)
    single = jax.tree.map(lambda *x: np.concatenate(x), *(next(collector) for _ in range(40)))
    jax.tree.map(assert_array_equal, whole, single)
    assert threads == {threading.get_ident()}


def test_an_env_may_use_jax_and_collect_from_another():
    inner, policy = watched(lambda reward: 2.0), Partial(wide, jnp.ones((2, 2)))

    def reward(_):
        collected = jrl.collectors.rollout(inner, policy, KEY, 4)["next"]["reward"].sum()
        return collected + (jnp.ones((256, 256)) @ jnp.ones((256, 256)))[0, 0]

    batch = jrl.collectors.rollout(watched(reward), policy, KEY, 5)
    assert_array_equal(batch["next"]["reward"], np.full((5, 1), 8 + 256))


def test_an_envs_error_arrives_as_it_was_raised():
    with pytest.raises(ZeroDivisionError):
        jrl.collectors.rollout(watched(lambda r: 1 // 0), Partial(wide, jnp.ones((2, 2))), KEY, 9)


def test_ctrl_c_is_a_keyboard_interrupt_wherever_it_strikes(request):
    """It strikes at each call of a function in turn, over two steps of the env."""
    gc.disable()  # Python drops an interrupt that strikes in JAX's hook for the garbage collector.
    request.addfinalizer(gc.enable)
    request.addfinalizer(lambda: sys.setprofile(None))
    struck, ahead, rewards = [], [], []

    def strike(frame, event, _):
        if event == "call" and not ahead.pop():
            struck.append(frame.f_code)
            raise KeyboardInterrupt

    def reward(value):
        rewards.append(value)
        sys.setprofile(strike)
        return value

    env, policy = watched(reward), Partial(wide, jnp.ones((2, 2)))
    while len(rewards) < 3:
        ahead[:], rewards[:] = range(len(struck) + 1), ()
        with pytest.raises(KeyboardInterrupt):
            jrl.collectors.rollout(env, policy, KEY, 50)
    assert any("buffer_callback" in code.co_filename for code in struck)


@pytest.mark.parametrize("action", [0, 1])
def test_a_constant_policy_takes_every_step(action):
    env = jrl.envs.from_gymnasium("CartPole-v1")
    batch = jrl.collectors.rollout(env, lambda observation, key: jnp.full(1, action), KEY, 6)
    assert (np.diff(batch["observation"][:, 0, 1]) * (2 * action - 1) > 0).sum() == 5
