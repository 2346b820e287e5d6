"""A directory belongs to one run: a call that would act otherwise is refused by name."""

import functools
import json
import re
import shutil
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from gymnasium.envs.toy_text import FrozenLakeEnv

import jrl
from jrl.agents import A2C, DQN
from jrl.specs import Box, Discrete
from jrl.training import Evaluation, load_policy, load_settings
from tests.agents import tiny
from tests.training import child, older_runs
from tests.training.tasks import bits

train = functools.partial(jrl.train, progress=False)


def test_other_settings_are_refused_by_name(finished):
    with pytest.raises(ValueError, match="'seed' was 0 and is 1; 'steps' was 640 and is 320"):
        child.dqn(finished[0], seed=1, steps=320)
    with pytest.raises(ValueError, match=r"'options\.gamma' was 0\.99 and is 0\.9;.*'transforms'"):
        jrl.train(jrl.agents.DQN(gamma=0.9), child.cartpole().env, steps=640, directory=finished[0])


def test_another_env_with_the_same_specs_is_refused(finished):
    env = jrl.envs.from_gymnasium("CartPole-v0")
    with pytest.raises(ValueError, match="'env' was CartPole-v1 and is CartPole-v0"):
        jrl.train(jrl.agents.DQN(), env, steps=640, directory=finished[0])


def test_other_networks_optimisers_data_and_keywords_are_refused_by_name(tmp_path):
    def networks(activation, seed=0):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(2, 8, rngs=rngs), activation, nnx.Linear(8, 2, rngs=rngs)
        return jrl.Networks(q=nnx.Sequential(*layers))

    def schedule(steps):
        return optax.adam(optax.linear_schedule(1e-3, 0, steps, transition_begin=500))

    data = tiny.dataset(True)
    agent = DQN(networks=networks(nnx.relu), optimizer=schedule(1_000))
    run = functools.partial(train, steps=2, directory=tmp_path / "data")
    first = run(agent, data)
    equal = DQN(networks=networks(nnx.relu, seed=1), optimizer=schedule(1_000))
    assert bits(run(equal, data).state) == bits(first.state)
    with pytest.raises(ValueError, match="'networks' computes something else for 'q'"):
        run(agent.replace(networks=networks(nnx.tanh)), data)
    with pytest.raises(ValueError, match="is from other networks"):
        load_policy(tmp_path / "data", agent.replace(networks=networks(nnx.tanh)))
    with pytest.raises(ValueError, match="'optimizer' computes something else for 'q'"):
        run(agent.replace(optimizer=schedule(2_000)), data)
    rows = jrl.collectors.rollout(tiny.make(True), None, jax.random.key(0), 256)
    rows["next"]["reward"] = rows["next"]["reward"].at[5, 0].add(1)
    with pytest.raises(ValueError, match="'dataset' holds other rows"):
        run(agent, jrl.datasets.from_rollout(rows, action_spec=data.action_spec))

    run = functools.partial(train, A2C(hidden=(4,)), steps=8, directory=tmp_path / "env")
    run(jrl.envs.from_gymnasium("Pendulum-v1", g=9.0))
    with pytest.raises(ValueError, match=r"'env_keywords\.g' was 9\.0 and is 3\.7"):
        run(jrl.envs.from_gymnasium("Pendulum-v1", g=3.7))


def scaled(base, factor):
    class Mine(base):
        def loss(self, state, batch, key):
            total, info = super().loss(state, batch, key)
            return factor * total, info

    return Mine


@pytest.mark.parametrize(
    ("base", "options", "make"),
    [
        (A2C, {"rollout_steps": 2}, tiny.make),
        (DQN, {"warmup_steps": 0, "rollout_steps": 2}, tiny.make),
        (DQN, {}, tiny.dataset),
    ],
)
def test_an_edited_loss_is_refused(tmp_path, base, options, make):
    def run(factor):
        agent = scaled(base, factor)(hidden=(4,), **options)
        return train(agent, make(True), steps=16, directory=tmp_path)

    assert bits(run(1.0).state) == bits(run(1.0).state)
    with pytest.raises(ValueError, match="'loss' computes something else"):
        run(1.1 if base is DQN else -1.0)


def test_an_edit_that_shows_in_no_first_gradient_is_refused(tmp_path):
    def kind(after=5, copies=False, **attributes):
        class Late(DQN):
            def loss(self, state, batch, key):
                total, info = super().loss(state, batch, key)
                return total * jnp.where(state.updates > after, self.boost, 1), info

        if copies:
            attributes["update_targets"] = lambda self, state: state.nets
        return type("Mine", (Late,), {"boost": 2.0} | attributes)

    def run(kind):
        return train(kind(hidden=(4,)), tiny.dataset(True), steps=2, directory=tmp_path)

    assert bits(run(kind()).state) == bits(run(kind()).state)
    edits = {"loss": kind(after=9), "update_targets": kind(copies=True), "boost": kind(boost=3.0)}
    for name, edited in edits.items():
        with pytest.raises(ValueError, match=f"the agent's class has another '{name}'\\. "):
            run(edited)


def test_an_env_whose_functions_compute_something_else_is_refused(tmp_path):
    def run(gravity):
        def step(height, action, key):
            return height - gravity, (height - gravity)[None], 1.0, False, False

        env = jrl.envs.from_functions(
            lambda key: (jnp.float32(0), jnp.zeros(1)), step, Box((1,)), Discrete(2), 2
        )
        return train(A2C(hidden=(), rollout_steps=2), env, steps=4, directory=tmp_path)

    assert bits(run(10.0).state) == bits(run(10.0).state)
    with pytest.raises(ValueError, match="'env' computes something else for 'step'"):
        run(1.0)


def test_an_env_from_a_factory_has_its_name_and_its_keywords(tmp_path):
    def run(g):
        env = jrl.envs.from_gymnasium(lambda: gymnasium.make("Pendulum-v1", g=g))
        return train(A2C(hidden=(), rollout_steps=2), env, steps=2, directory=tmp_path)

    run(10.0)
    assert load_settings(tmp_path)["settings"]["env"] == "Pendulum-v1"
    with pytest.raises(ValueError, match=r"'env_keywords\.g' was 10\.0 and is 1\.0"):
        run(1.0)


def test_an_env_of_ones_own_class_is_refused_by_the_setting_that_changed(tmp_path):
    def run(is_slippery):
        env = jrl.envs.from_gymnasium(lambda: FrozenLakeEnv(is_slippery=is_slippery))
        return train(A2C(hidden=(), rollout_steps=2), env, steps=2, directory=tmp_path)

    assert bits(run(True).policy) == bits(run(True).policy)
    with pytest.raises(ValueError, match=r"in 'env', 'FrozenLakeEnv\.P' was"):
        run(False)


def test_a_factory_that_draws_its_map_by_chance_resumes(tmp_path):
    for steps in (2, 4):
        env = jrl.envs.from_gymnasium(lambda: FrozenLakeEnv(map_name=None))
        run = train(A2C(hidden=(), rollout_steps=2), env, steps=steps, directory=tmp_path)
    assert run.metrics["step"].tolist() == [2, 4]


def test_a_factory_that_names_its_videos_by_the_time_of_day_resumes(tmp_path):
    def make(name):
        env = gymnasium.make("CartPole-v1")
        env.folder = f"videos/{name}"
        return env

    for steps, name in ((2, "ppo__1__1700000000"), (4, "ppo__1__1700000060")):
        env = jrl.envs.from_gymnasium(make, name=name)
        run = train(A2C(hidden=(), rollout_steps=2), env, steps=steps, directory=tmp_path)
    assert run.metrics["step"].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("name", "call"),
    [("clipped", older_runs.with_clipped_actions), ("torchrl", older_runs.through_torchrl)],
)
def test_an_older_run_whose_wrapper_hid_the_bounds_resumes(tmp_path, name, call):
    sample = Path(older_runs.__file__).parent / "layouts_v2" / name
    directory, seen = shutil.copytree(sample, tmp_path / "run"), jnp.array([[1, 0, 0], [0, 0, 1e6]])
    wanted = load_policy(sample)(seen)
    assert abs(wanted[0]) < 2 < abs(wanted[1])
    assert call(directory, 32).policy(seen) == pytest.approx(wanted.clip(-2, 2))
    for steps in (36, 40):
        assert call(directory, steps).metrics["step"][-1] == steps
    assert load_policy(directory)(seen)[1] == wanted[1].clip(-2, 2)


def test_a_wrapper_with_another_lambda_is_refused_unless_the_run_knows_only_its_name(tmp_path):
    def run(scale):
        wrap, make = gymnasium.wrappers.TransformReward, gymnasium.make
        env = jrl.envs.from_gymnasium(lambda: wrap(make("Pendulum-v1"), lambda r: scale * r))
        return train(A2C(hidden=(), rollout_steps=2), env, steps=2, directory=tmp_path)

    first = run(0.1)
    with pytest.raises(ValueError, match=r"'env_keywords\.wrappers' was"):
        run(10.0)
    file = tmp_path / "settings.json"
    older = json.loads(re.sub(r" \(Python .*?\)", "", file.read_text()))
    del older["fingerprints"]["env"]
    file.write_text(json.dumps(older))
    assert bits(run(0.1).policy) == bits(first.policy)


def test_another_evaluation_is_refused_while_its_timing_may_change(tmp_path):
    env = child.cartpole()
    child.dqn(tmp_path, evaluation=Evaluation(env, every=320, episodes=2))
    child.dqn(tmp_path, evaluation=Evaluation(env, every=160, episodes=2, stop_at=500))
    child.dqn(tmp_path, steps=672)
    with pytest.raises(ValueError, match=r"'evaluation\.episodes' was 2 and is 3"):
        child.dqn(tmp_path, steps=672, evaluation=Evaluation(env, episodes=3))
    with pytest.raises(ValueError, match=r"'evaluation\.transforms' was"):
        child.dqn(
            tmp_path, steps=672, evaluation=Evaluation(jrl.envs.StepLimit(env, 5), episodes=2)
        )


def test_a_probe_lets_a_fault_through(tmp_path):
    class Faulty(jrl.agents.DQN):
        def make_networks(self, *arguments):
            def value(observation):
                raise MemoryError

            nets = super().make_networks(*arguments)
            return nets.replace(value=jax.tree_util.Partial(value))

    with pytest.raises(MemoryError):
        train(Faulty(hidden=(4,)), tiny.dataset(True), steps=1, directory=tmp_path)
