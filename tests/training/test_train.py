import functools
import re

import numpy as np
from numpy.testing import assert_array_equal
from torchrl.envs import GymEnv

import bridge
import jrl
from jrl.agents import PPO, SAC

train = functools.partial(jrl.train, progress=False)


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
