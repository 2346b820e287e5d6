"""Values that are not finite stop a run, and are never saved."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jrl
from jrl.agents import A2C, DQN, IQL
from jrl.specs import Discrete
from jrl.training import load_policy
from tests.agents import tiny
from tests.training import tasks
from tests.training.tasks import checkpoints

train = functools.partial(jrl.train, progress=False)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(tmp_path):
    batches = [tiny.dataset(True)[:16] for _ in range(4)]
    batches[3]["next"]["reward"] = np.full(16, np.nan, "f")
    options = {"report_every": 2, "checkpoint_seconds": 0, "action_spec": Discrete(2)}
    agent = jrl.agents.IQL(hidden=(8,), batch_size=16)
    with pytest.raises(FloatingPointError, match="'loss_qvalue' became NaN or infinite at step 4"):
        jrl.train(agent, batches, steps=10, directory=tmp_path, progress=False, **options)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


@pytest.mark.parametrize(
    ("agent", "bad"),
    [(A2C(hidden=(4,), rollout_steps=4), np.inf), (DQN(hidden=(4,), warmup_steps=80), np.nan)],
)
def test_a_bad_observation_is_named_and_the_good_files_stay(tmp_path, agent, bad):
    options = {"directory": tmp_path, "report_every": 8, "checkpoint_seconds": 0}
    with pytest.raises(FloatingPointError, match=r"'observation' is NaN .* at step 24\."):
        train(agent, tasks.sensor(bad, at=10), steps=96, **options)
    assert checkpoints(tmp_path) == [8, 16]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(load_policy(tmp_path)))


def own_dqn(first_layer):
    q = nnx.Sequential(first_layer, nnx.Linear(1, 2, rngs=nnx.Rngs(0)))
    return DQN(networks=jrl.Networks(q=q), warmup_steps=80, batch_size=4)


def test_a_bad_observation_that_the_users_networks_cannot_take_is_never_saved(tmp_path):
    options = {"directory": tmp_path, "report_every": 8, "checkpoint_seconds": 0}
    with pytest.raises(FloatingPointError, match=r"^'next.observation' is NaN .* no action for"):
        train(own_dqn(nnx.relu), tasks.sensor(np.nan, at=10), steps=96, **options)
    assert checkpoints(tmp_path) == [8, 16]


def test_the_users_networks_may_be_made_for_nan():
    with pytest.warns(UserWarning, match="observation' is NaN or infinite at step 2"):
        run = train(own_dqn(jnp.nan_to_num), tasks.sensor(np.nan, at=10), steps=96)
    assert np.isfinite(run.metrics["loss"][-1])


def test_offline_a_bad_observation_is_named_unless_nothing_reads_it():
    batches = [tiny.dataset(True)[:16] for _ in range(4)]
    after = batches[1]["next"]
    after["terminated"][0] = after["done"][0] = True
    after["observation"][0] = np.nan
    batches[2]["observation"][5] = np.inf
    with pytest.raises(FloatingPointError, match=r"^'observation' is NaN or infinite at step 3\."):
        train(IQL(hidden=(8,), batch_size=16), batches, steps=4, action_spec=jrl.specs.Discrete(2))


def test_weights_that_the_last_step_ruins_are_never_returned():
    agent = IQL(hidden=(8,), batch_size=16, optimizer=optax.scale(np.inf))
    with pytest.raises(FloatingPointError, match=r"'actor\.mlp.*' became NaN .* by step 1\."):
        train(agent, tiny.dataset(True), steps=1)
