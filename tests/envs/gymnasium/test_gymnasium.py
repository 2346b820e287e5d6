import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from jrl import collectors, envs
from jrl.specs import Box, Discrete
from tests.envs import toys
from tests.envs.adapted import host_counter, vector
from tests.trees import assert_same

KEY = jax.random.key(0)
SPACE = spaces.Dict(
    box=spaces.Box(-1, 2, (2,), np.float64),
    choice=spaces.Discrete(3, start=-1),
    rest=spaces.Tuple(
        [
            spaces.MultiDiscrete([2, 4], start=[5, 0]),
            spaces.MultiBinary([2, 2]),
            spaces.Box(0, 255, (2, 3), np.uint8),
        ]
    ),
)
echo = functools.partial(toys.Echo, SPACE)


@pytest.mark.parametrize(
    "build",
    [
        lambda: envs.from_gymnasium(echo, 3, check=True),
        lambda: envs.from_gymnasium(echo, 3, workers=1, check=True),
        lambda: envs.from_gymnasium(SyncVectorEnv([echo] * 3), check=True),
    ],
    ids=["serial", "worker", "vector"],
)
def test_every_kind_of_space_goes_there_and_back(build):
    with build() as env:
        assert env.action_spec == env.observation_spec
        assert env.observation_spec == {
            "box": Box((2,), np.float32, -1, 2),
            "choice": Discrete(3),
            "rest": (Discrete([2, 4]), Discrete(2, (2, 2), np.int8), Box((2, 3), np.uint8)),
        }
        batch = collectors.rollout(env, None, KEY, 8)
    assert_same(batch["next"]["observation"], batch["action"])
    assert set(batch["action"]["choice"].ravel()) == {0, 1, 2}


def test_an_action_outside_the_bounds_is_clipped_for_the_env_only():
    env = envs.from_gymnasium(lambda: toys.Echo(spaces.Box(-1, 2, (2,))))
    batch = collectors.rollout(env, lambda o, key: jnp.array([[-5.0, 7.0]]), KEY, 1)
    np.testing.assert_array_equal(batch["action"], [[[-5, 7]]])
    np.testing.assert_array_equal(batch["next"]["observation"], [[[-1, 2]]])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_all_forms_give_the_same_batches(mode):
    def batch(env):
        return collectors.rollout(env, None, KEY, 64)

    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    expected = batch(envs.from_gymnasium("CartPole-v1", 3))
    assert expected["next"]["done"].any()
    assert_same(
        batch(envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 3, **options))), expected
    )


def test_the_default_vector_cartpole_is_replaced_by_its_twins():
    given = gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=4)
    given.gravity = 1.0

    def twin():
        env = gymnasium.make("CartPole-v1", max_episode_steps=4)
        env.unwrapped.gravity = 1.0
        return env

    env, twins = envs.from_gymnasium(given), envs.from_gymnasium(twin, 3)
    batch = collectors.rollout(env, None, KEY, 64)
    assert batch["next"]["truncated"].sum() == 48
    assert_same(batch, collectors.rollout(twins, None, KEY, 64))


def test_a_next_step_env_that_cannot_reset_singly_is_refused():
    class Deaf(gymnasium.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    env = Deaf(vector(SyncVectorEnv, AutoresetMode.NEXT_STEP))
    with pytest.raises(ValueError, match="steps that never happened"):
        envs.from_gymnasium(env)


def test_mujoco_matches_the_env_stepped_by_hand():
    with envs.from_gymnasium("Hopper-v5", check=True) as env:
        batch = collectors.rollout(env, None, KEY, 64)
        seed = env._engine.envs[0].np_random_seed
    assert batch["next"]["terminated"].any()
    by_hand = gymnasium.make("Hopper-v5")
    observation, _ = by_hand.reset(seed=seed)
    for t in range(64):
        np.testing.assert_array_equal(batch["observation"][t, 0], observation.astype("f"))
        observation, reward, terminated, _, _ = by_hand.step(batch["action"][t, 0])
        np.testing.assert_array_equal(batch["next"]["observation"][t, 0], observation.astype("f"))
        assert batch["next"]["reward"][t, 0] == np.float32(reward)
        assert batch["next"]["terminated"][t, 0] == terminated
        if terminated:
            observation, _ = by_hand.reset()


def test_atari_pixels_stay_uint8_and_match_across_workers():
    pytest.importorskip("ale_py")

    def make():
        env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
        return gymnasium.wrappers.AtariPreprocessing(env, noop_max=3)

    batches = []
    for workers in (0, 2):
        with envs.FrameStack(
            envs.StepLimit(envs.from_gymnasium(make, 2, workers=workers), 5), 4
        ) as env:
            batches.append(collectors.rollout(env, None, KEY, 8))
    pixels = batches[0]["next"]["observation"]
    assert (pixels.shape, pixels.dtype) == ((8, 2, 84, 84, 4), np.uint8)
    assert pixels.std() > 0
    assert_same(*batches)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_native_atari_vector_env_reports_no_false_step(mode):
    native = pytest.importorskip("ale_py").AtariVectorEnv(
        "pong",
        2,
        autoreset_mode=mode,
        max_num_frames_per_episode=60,
        noop_max=0,
        use_fire_reset=False,
    )
    with envs.from_gymnasium(native) as env:
        batch = collectors.rollout(env, None, KEY, 32)
    ends = np.flatnonzero(batch["next"]["truncated"][:, 0])
    np.testing.assert_array_equal(ends, [14, 29])
    np.testing.assert_array_equal(batch["observation"][15], batch["observation"][0])
    assert (batch["next"]["observation"][14] != batch["observation"][15]).any()


def test_64_bit_values_never_wrap():
    env = envs.from_gymnasium(lambda: toys.Echo(spaces.Box(2**32, 2**33, (1,), np.int64)))
    with pytest.raises(ValueError, match=r"'observation' holds \d+, which does not fit int32"):
        env.reset(KEY)


def test_x64_keeps_64_bits(x64):
    env = envs.NormalizeObservation(envs.from_gymnasium(toys.Echo, space=SPACE["box"]))
    next_ = collectors.rollout(env, None, KEY, 1)["next"]
    assert next_["observation"].dtype == next_["reward"].dtype == np.float64


def test_a_host_env_refuses_an_old_state_a_trace_and_use_after_closing():
    env = host_counter()
    state = collectors.start(env, KEY)
    with pytest.raises(TypeError, match="host env cannot run inside jit"):
        jax.jit(lambda state: collectors.collect(env, None, state, 2))(state)
    collectors.rollout(env, None, KEY, 2)
    with pytest.raises(RuntimeError, match="out of date"):
        collectors.collect(env, None, state, 2)
    env.close()
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset(KEY)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: envs.from_gymnasium(toys.Counter()), TypeError, "pass a function"),
        (lambda: envs.from_gymnasium(lambda: 3), TypeError, "expected one gymnasium.Env"),
        (
            lambda: envs.from_gymnasium(functools.cache(toys.Counter), 2),
            ValueError,
            "same env twice",
        ),
        (lambda: host_counter(0), ValueError, "'num_envs' is 0"),
        (lambda: host_counter(2, workers=3), ValueError, "3 workers need"),
        (lambda: envs.from_gymnasium(SyncVectorEnv([echo]), 2), ValueError, "already built"),
        (
            lambda: envs.from_gymnasium(lambda: toys.Echo(spaces.Dict(task=spaces.Text(5)))),
            TypeError,
            "'observation.task' has the space Text",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
