import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torchrl.envs import GymEnv

import bridge
import jrl
from jrl.agents import DQN, IQL, PPO, SAC
from jrl.specs import Box, Discrete
from jrl.training import _plan, fit
from jrl.training._rounds import loaders
from tests.agents import tiny

train = functools.partial(jrl.train, progress=False)
OFFLINE = IQL(hidden=(8,), batch_size=16)


def assert_same(first, second, **tolerance):
    jax.tree.map(functools.partial(assert_allclose, **tolerance), first, second)


def test_ppo_solves_cartpole_with_its_defaults(capsys):
    env, rows = jrl.envs.from_gymnasium("CartPole-v1", num_envs=8), []
    run = jrl.train(PPO(), env, steps=100_000, callback=rows.append)
    assert jrl.evaluate(run.policy, env, episodes=24, seed=1).mean() >= 475
    assert re.fullmatch(r"step 99328/99328 return [\d.]+\n", capsys.readouterr().err)
    assert_array_equal([row["step"] for row in rows], run.metrics["step"])
    assert_array_equal(run.metrics["episode_return"], run.metrics["episode_length"])


def test_a_torchrl_env_with_continuous_actions_trains_off_policy():
    with bridge.from_torchrl(GymEnv("Pendulum-v1")) as env:
        run = train(SAC(hidden=(8,), batch_size=8, warmup_steps=10), env, steps=30)
    assert (run.state.agent.updates, run.state.buffer.size) == (21, 30)
    assert np.isnan(run.metrics["loss_qvalue"][:9]).all()
    assert np.isfinite(run.metrics["loss_qvalue"][9:]).all()


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_dataset_without_room_on_the_device_gives_the_same_run(monkeypatch, n_step):
    agent, data = OFFLINE.replace(n_step=n_step), tiny.dataset(True)
    on_device = train(agent, data, steps=10)
    monkeypatch.setattr(loaders, "free_bytes", lambda device: data.nbytes)
    monkeypatch.delattr(type(data).__base__, "to_device")
    on_host = train(agent, data, steps=10, report_every=4)
    assert_same(on_host.state.agent, on_device.state.agent, rtol=1e-5, atol=1e-7)
    assert on_host.metrics["step"].tolist() == [4, 8, 10]


def test_an_accelerators_separate_warm_up_gives_the_same_run(monkeypatch):
    agent, env = DQN(hidden=(8,), warmup_steps=100, batch_size=8), tiny.make(True)
    together = train(agent, env, steps=192, report_every=64)
    monkeypatch.setattr(_plan, "_first_device", lambda mesh: types.SimpleNamespace(platform="gpu"))
    for run in (
        train(agent, env, steps=192, report_every=64),
        fit(agent, env, jax.random.key(0), steps=192, reports=3),
    ):
        assert run.state.agent.updates == 3 * 8
        assert_same(run.state.agent, together.state.agent, atol=1e-6)
        assert_allclose(run.metrics["loss"], together.metrics["loss"], rtol=1e-5)


def test_any_iterable_of_batches_trains_an_offline_agent():
    batches = [tiny.dataset(True)[i : i + 16] for i in (0, 16)]
    options = {"steps": 5, "action_spec": Discrete(2)}
    again_and_again = train(OFFLINE, batches, **options)
    tensordicts = [bridge.to_torch(batch, batch_size=[16]) for batch in batches * 3]
    assert_same(
        train(OFFLINE, bridge.prefetch(tensordicts), **options).policy, again_and_again.policy
    )
    with pytest.raises(ValueError, match="ran out"):
        train(OFFLINE, iter(batches), **options)
    with pytest.raises(TypeError, match=r"bridge\.prefetch"):
        train(OFFLINE, tensordicts, **options)
    with pytest.raises(ValueError, match="Pass action_spec="):
        train(OFFLINE, batches, steps=5)


def test_a_sweep_under_vmap_holds_the_single_runs():
    agent, env = PPO(hidden=(8,), rollout_steps=4, epochs=1), tiny.make(True)

    def run(rate, seed):
        return fit(agent.replace(learning_rate=rate), env, jax.random.key(seed), steps=96).policy

    policies = jax.jit(jax.vmap(run))(jnp.array([1e-3, 1e-2]), jnp.array([0, 7]))
    single = train(agent.replace(learning_rate=1e-2), env, steps=96, seed=7).policy
    assert_same(jax.tree.map(lambda x: x[1], policies), single, atol=1e-5)


def test_a_whole_run_lowers_for_accelerators_at_a_size_that_ignores_its_length():
    data = tiny.dataset(True).to_device()

    def size(steps):
        run = functools.partial(fit, OFFLINE, steps=steps, reports=1, action_spec=Discrete(2))
        metrics = jax.jit(lambda data, key: run(data, key).metrics)
        exported = jax.export.export(metrics, platforms=["cuda", "tpu"])(data, jax.random.key(0))
        return exported.mlir_module().count("stablehlo.")

    assert size(10) == size(1_000)


def countdown(longest):
    """Each episode's length, and so its return, is drawn from 1 and `longest`."""

    def reset(key):
        left = jnp.where(jax.random.bernoulli(key), 1, longest)
        return left, 0.0

    def step(left, action, key):
        return left - 1, 0.0, 1.0, left == 1, False

    return jrl.envs.from_functions(reset, step, Box(), Discrete(1), num_envs=64)


def test_evaluation_does_not_favour_short_episodes():
    returns = jrl.evaluate(None, jrl.envs.ClipReward(countdown(99), 0, 0), episodes=100)
    assert (returns.shape, set(returns)) == ((100,), {1, 99})
    assert 35 < returns.mean() < 65
    with pytest.raises(RuntimeError, match="has not ended after 60 steps"):
        jrl.evaluate(None, countdown(1000), episodes=64, max_steps=60)


def test_misuse_is_named():
    env = tiny.make(True)

    class DataOnly(IQL):
        learns_from = ("data",)

    with pytest.raises(TypeError, match="DataOnly is an offline agent"):
        train(DataOnly(), env, steps=10)
    with pytest.raises(TypeError, match=r"PPO .* needs a jrl\.envs\.Env"):
        train(PPO(), tiny.dataset(True), steps=10)
    with pytest.raises(TypeError, match=r"from_gymnasium\('CartPole-v1'\)"):
        train(PPO(), "CartPole-v1", steps=10)
    with pytest.raises(TypeError, match="expected an agent"):
        train(PPO, env, steps=10)
    with pytest.raises(ValueError, match=r"'steps' is .*; expected a whole number"):
        train(PPO(), env, steps=0)


def test_one_action_trains_alike_in_every_form_that_it_is_stored_in():
    batch, spec = tiny.dataset(False)[:16], jrl.specs.Box((1,), low=0, high=2)
    whole = np.arange(16) % 3
    agent = jrl.agents.TD3BC(hidden=(4,), batch_size=16)
    losses = [
        jrl.train(agent, [batch | {"action": action}], steps=1, action_spec=spec, progress=False)
        .metrics["loss_actor"]
        .item()
        for action in (whole[:, None].astype("f"), whole[:, None], whole.astype("f"))
    ]
    assert losses == pytest.approx([losses[0]] * 3)
