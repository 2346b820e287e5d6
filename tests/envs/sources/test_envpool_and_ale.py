"""EnvPool and ALE's vector env, beside the bare simulators."""

import envpool
import gymnasium
import jax
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

import jrl
from jrl import collectors, envs, networks
from tests.envs.adapted import ale

KEY = jax.random.key(0)
SEED = int(jax.random.bits(KEY, dtype=np.uint32)) >> 2


def play(env, steps, action):
    state, _ = env.reset(KEY)
    rows = []
    for _ in range(steps):
        state, next_, _ = env.step(state, np.full(env.num_envs, action))
        rows.append(next_)
    return jax.tree.map(lambda *parts: np.stack(parts), *rows)


@pytest.mark.parametrize("task", ["CartPole-v1", "Hopper-v5"])
def test_steps_are_the_pools_own_without_those_that_it_spends_on_resets(task):
    with envs.from_envpool(task, 3, max_episode_steps=20) as env:
        batch = jax.device_get(collectors.rollout(env, None, KEY, 90))
        seed = env._engine.env._pool.config["seed"]
    next_ = batch["next"]
    assert next_["terminated"].any()
    assert next_["truncated"].any()
    for i in range(3):
        bare = envpool.make_gymnasium(task, seed=seed + i, max_episode_steps=20)
        shown = bare.reset()[0]
        for t, action in enumerate(batch["action"][:, i : i + 1]):
            np.testing.assert_array_equal(batch["observation"][t, i], shown[0].astype("f4"))
            shown, *signals, _ = bare.step(action)
            np.testing.assert_array_equal(next_["observation"][t, i], shown[0].astype("f4"))
            ours = [next_[name][t, i] for name in ("reward", "terminated", "truncated")]
            assert ours == [signal[0] for signal in signals]
            if next_["done"][t, i]:
                shown = bare.step(action)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.from_envpool("SpaceInvaders-v5", reward_clip=True),
        lambda: envs.from_gymnasium(ale("SpaceInvaders", 1)),
        lambda: envs.from_gymnasium(
            gymnasium.wrappers.vector.RecordEpisodeStatistics(ale("SpaceInvaders", 1))
        ),
    ],
    ids=["envpool", "ale", "wrapped ale"],
)
def test_the_learner_gets_clipped_rewards_and_the_return_is_the_score(make):
    with envs.EpisodeStatistics(make()) as env:
        assert networks.is_image(env.observation_spec)
        assert env.observation_spec.dtype == np.uint8
        next_ = play(env, 120, action=1)  # Fire.
    hits = next_["raw_reward"] > 0
    assert hits.any()
    assert not (next_["raw_reward"] % 5).any()  # An invader is worth 5 to 30.
    np.testing.assert_array_equal(next_["reward"], hits)
    assert next_["episode_return"][-1] == next_["raw_reward"].sum()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_game_over_is_an_ending_with_the_last_frames(mode):
    with envs.from_gymnasium(ale("Breakout", 1, autoreset_mode=mode)) as env:
        next_ = play(env, 150, action=1)  # Serve, and lose every ball.
    bare = ale("Breakout", 1)
    bare.reset(seed=SEED)
    for t in range(int(next_["done"].argmax()) + 1):
        frames, _, terminated, *_ = bare.step(np.ones(1, int))
        np.testing.assert_array_equal(next_["observation"][t], frames)
    assert terminated
    assert next_["terminated"][t]
    assert not next_["truncated"].any()


def test_a_game_over_at_the_time_limit_is_an_ending():
    with envs.from_envpool("Breakout-v5") as env:
        length = int(play(env, 150, action=1)["terminated"].argmax()) + 1
    assert length > 100
    with envs.from_envpool("Breakout-v5", max_episode_steps=length) as env:
        next_ = play(env, length, action=1)
    assert next_["terminated"][-1]
    assert next_["truncated"][-1]


def test_unbounded_observations_are_declared_so():
    with envs.from_envpool("CheetahRun-v1") as env:
        spec = env.observation_spec["velocity"]
    assert (spec.low == -np.inf).all()
    assert (spec.high == np.inf).all()


def test_a_pools_masks_are_followed():
    with envs.from_envpool("Play2048-v1", 2) as env:
        batch = jax.device_get(collectors.rollout(env, None, KEY, 200))
    legal = np.take_along_axis(batch["action_mask"], batch["action"][..., None], -1)
    assert batch["next"]["done"].any()
    assert not batch["action_mask"].all()
    assert legal.all()
    assert (batch["next"]["reward"] >= 0).all()  # An illegal move costs 1.


def test_a_pool_renders_and_records_info():
    with envs.from_envpool(
        "CartPole-v1", 2, render_mode="rgb_array", info_keys="elapsed_step"
    ) as env:
        np.testing.assert_array_equal(play(env, 2, action=0)["elapsed_step"], [[1, 1], [2, 2]])
        assert env.render().shape == (400, 600, 3)


@pytest.mark.parametrize("action", [-1, 2])
def test_a_choice_that_does_not_exist_never_reaches_a_pool(action):
    with (
        envs.from_envpool("CartPole-v1") as env,
        pytest.raises(ValueError, match="expected 0 to 1"),
    ):
        play(env, 1, action)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("Pong-v0", {}, "no task 'Pong-v0'"),
        ("TicTacToe-v1", {}, "several players"),
        ("CartPole-v1", {"seed": 1}, "takes no 'seed'"),
        ("CartPole-v1", {"batch_size": 1}, "takes no 'batch_size'"),
    ],
)
def test_what_a_pool_cannot_do_is_refused(task, options, message):
    with pytest.raises(ValueError, match=message):
        envs.from_envpool(task, 2, **options)


def test_a_built_pool_is_pointed_to_from_envpool():
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=2)
    for given in (pool, lambda: pool, gymnasium.vector.VectorWrapper(pool)):
        with pytest.raises(TypeError, match=r"jrl\.envs\.from_envpool"):
            envs.from_gymnasium(given)
    with pytest.raises(TypeError, match="the id of a task"):
        envs.from_envpool(pool)


def test_rewards_that_ale_may_have_clipped_are_never_called_a_return():
    options = {"max_num_frames_per_episode": 8, "noop_max": 0, "img_height": 8, "img_width": 8}
    with envs.from_gymnasium(AtariVectorEnv("pong", 1, **options)) as env:
        run = jrl.train(jrl.agents.A2C(hidden=(), rollout_steps=4), env, steps=4, progress=False)
        assert {"episode_return", "episode_reward_sum"} & set(run.metrics) == {"episode_reward_sum"}
        with pytest.raises(ValueError, match=r"Evaluate on gymnasium\.make_vec"):
            jrl.evaluate(run.policy, env)


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"life_loss_info": True}])
def test_what_ale_cannot_do_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        envs.from_gymnasium(ale("Pong", 2, **options))


def test_a_pools_game_goes_on_after_a_lost_life():
    with envs.from_envpool("Breakout-v5", episodic_life=True, info_keys="lives") as env:
        next_ = play(env, 200, action=1)
    assert next_["lives"][next_["terminated"]][:6].tolist() == [4, 3, 2, 1, 0, 4]
