import gymnasium
import jax
import numpy as np
import pytest

from jrl import collectors, envs
from jrl.replay import Buffer, FrameStack, HostBuffer
from tests.replay.data import contents, part, stacked_rollout
from tests.trees import assert_same


def with_stacks(rollout, change):
    after = rollout["next"] | {"observation": change(rollout["next"]["observation"])}
    return rollout | {"observation": change(rollout["observation"]), "next": after}


@pytest.mark.parametrize("padding", ["first", "zero", "none"])
def test_stacks_and_final_frames_are_rebuilt_exactly(kind, padding):
    rollout = stacked_rollout([1, 9, 2, 13, 1, 14], padding)
    buffer = kind.create(part(rollout, 0), 25, frames=FrameStack(3))
    for start in range(0, 40, 8):
        buffer = buffer.add(part(rollout, slice(start, start + 8)))
    assert_same(contents(buffer), part(rollout, slice(15, None)))
    whole = HostBuffer.create(part(rollout, 0), 25).add(rollout)
    assert_same(contents(buffer, n_step=3, gamma=1.0), contents(whole, n_step=3, gamma=1.0))


@pytest.mark.parametrize(
    ("frames", "change"),
    [
        (FrameStack(3, axis=0), lambda x: np.moveaxis(x, -1, 1)),
        (FrameStack(3), lambda x: np.moveaxis(x, -1, 1)),
        (FrameStack(3, axis=0, channels=2), lambda x: np.moveaxis(x, -1, 1).reshape(-1, 6, 5)),
        (FrameStack(1, channels=3), lambda x: x),
        (
            [FrameStack(3, key=f"observation.{name}") for name in ("left", "right")],
            lambda x: {"left": x, "right": x[:, 0], "state": x[:, 0, 0]},
        ),
    ],
    ids=["first axis", "axis found", "colour", "no stack", "two cameras"],
)
def test_other_layouts_fill_the_capacity_in_less_room(kind, frames, change):
    rollout = with_stacks(stacked_rollout([230, 270]), change)
    buffer = kind.create(part(rollout, 0), 400, frames=frames).add(rollout)
    assert_same(contents(buffer), part(rollout, slice(100, None)))
    # At the least, each successor's 30 bytes go, for two 4-byte positions and a few spare frames.
    assert HostBuffer.create(part(rollout, 0), 400).nbytes - buffer.nbytes > 400 * 21


def test_short_episodes_cost_capacity_unless_announced():
    rollout = stacked_rollout([3] * 200)
    for frames, size in ((FrameStack(3), 215), (FrameStack(3, episode_length=3), 400)):
        buffer = HostBuffer.create(part(rollout, 0), 400, frames=frames).add(rollout)
        assert buffer.size == pytest.approx(size, abs=3 * (size < 400))
        assert_same(contents(buffer), part(rollout, slice(-buffer.size, None)))


def test_a_million_atari_transitions_take_about_7_gb(monkeypatch):
    monkeypatch.setattr("jrl._common.files.free_memory", lambda: 8 * 10**9)
    stack = np.zeros((4, 84, 84), np.uint8)
    example = {"observation": stack, "action": 0, "next": {"observation": stack, "reward": 0.0}}
    buffer = jax.eval_shape(lambda: Buffer.create(example, 10**6, frames=FrameStack(4, axis=0)))
    assert 7.05e9 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(buffer)) < 7.25e9
    with pytest.raises(MemoryError, match=r"56\.5 GB .* frames="):
        Buffer.create(example, 10**6)


def test_real_atari_play_with_time_outs(kind):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    env = gymnasium.make("ALE/Breakout-v5", frameskip=1)
    env = gymnasium.wrappers.AtariPreprocessing(env, noop_max=0)
    env = gymnasium.wrappers.TimeLimit(gymnasium.wrappers.FrameStackObservation(env, 4), 30)
    rows, (observation, _) = [], env.reset(seed=0)
    for t in range(100):
        successor, _, terminated, truncated, _ = env.step(t % 4)
        done = np.bool_(terminated or truncated)
        rows.append({"observation": observation, "next": {"observation": successor, "done": done}})
        observation = env.reset()[0] if done else successor
    env.close()
    rollout = jax.tree.map(lambda *x: np.stack(x), *rows)
    buffer = kind.create(rows[0], 80, frames=FrameStack(4, axis=0))
    for t in range(100):
        buffer = buffer.add(part(rollout, slice(t, t + 1)))
    assert rollout["next"]["done"].sum() == 3
    assert_same(contents(buffer), part(rollout, slice(20, None)))


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 9, 9), 0), ((9, 9, 4), -1), ((4, 9, 9, 3), 0), ((4, 4), -1)]
)
def test_the_axis_is_found_from_the_shape(shape, axis):
    example = {"observation": np.zeros(shape), "next": {"observation": np.zeros(shape)}}
    assert HostBuffer.create(example, 8, frames=FrameStack(4)).frames == (FrameStack(4, axis),)
    with pytest.raises(ValueError, match="needs 5 entries along axis -1 or 0"):
        HostBuffer.create(example, 8, frames=FrameStack(5))


@pytest.mark.parametrize("source", ["envpool", "ale_py"])
def test_the_stacks_of_the_fast_atari_envs_come_back_as_they_were(source):
    pytest.importorskip(source)
    if source == "envpool":
        env = envs.from_envpool("Pong-v5", num_envs=2, max_episode_steps=20)
    else:
        pong = gymnasium.make_vec("ale_py:ALE/Pong-v5", 2, max_num_frames_per_episode=100)
        env = envs.from_gymnasium(pong)
    with env:
        rollout = collectors.rollout(env, None, jax.random.key(0), 60)
    assert (rollout["next"]["done"].sum(0) >= 2).all()
    example = jax.tree.map(lambda x: x[0, 0], rollout)
    buffer = Buffer.create(example, 120, num_envs=2, frames=FrameStack(4)).add(rollout)
    assert_same(buffer.read(buffer.indices()), rollout)
