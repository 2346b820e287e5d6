"""What an env tells beside its transitions: `info`, frames, and how it was made."""

import datetime
import functools
import json
import pathlib
import random
import re
import time
import uuid
from argparse import Namespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jrl import envs
from jrl.envs.adapters import checksum_of
from jrl.specs import Box, Discrete
from tests.envs import toys
from tests.envs.adapted import gate_state, gates, host_counter, jax_counter, jax_gate, walk

KEY = jax.random.key(0)
GATES = gates(info_keys=("success", "t"))


@pytest.fixture(scope="module", params=GATES)
def env(request):
    with envs.EpisodeStatistics(GATES[request.param]()) as env:
        yield env


def test_an_episode_ends_with_its_own_last_info(env):
    assert env.info_keys == ("success", "t")
    _, _, next_ = walk(env, 7)
    t, tag = gate_state(next_["observation"])
    np.testing.assert_array_equal(next_["t"], t.astype("f"), strict=True)
    np.testing.assert_array_equal(next_["success"], np.where(next_["done"], tag == 0, np.nan))
    assert {0, 1} <= set(next_["success"].ravel())
    assert envs.check(env, steps=4) is None


def test_render_shows_the_first_copy(env):
    state, observation = env.reset(KEY)
    action = jax.tree.map(lambda mask: mask.argmax(-1), envs.action_mask(env, observation))
    state, _, observation = env.step(state, action)
    _, tag = gate_state(jax.tree.map(lambda x: np.asarray(x)[None], observation))
    expected = np.full((5, 6, 3), 10 * tag[0, 0] + 1, np.uint8)
    np.testing.assert_array_equal(env.render(state), expected, strict=True)


def test_a_key_that_never_comes_is_announced():
    env = envs.from_gymnasium(toys.Gate, info_keys="is_success")
    with pytest.warns(UserWarning, match=r"no info has had \['is_success'\].*'success'"):
        assert np.isnan(walk(env, 3)[2]["is_success"]).all()


class Chatty(toys.Counter):
    def step(self, action):
        return *super().step(action)[:4], {"name": "door", "pose": np.zeros(2), "episode": {"r": 1}}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: envs.from_gymnasium(Chatty, info_keys=["name"]), r"info\['name'\] is 'door'"),
        (lambda: envs.from_gymnasium(Chatty, info_keys=["pose"]), "records one number"),
        (lambda: envs.from_gymnasium(Chatty, info_keys=["episode"]), "records one number"),
        (lambda: jax_gate(info_keys=["state"]), "records one number"),
        (lambda: jax_gate(info_keys=["won"]), r"info\['won'\] is missing.*'success'"),
        (lambda: host_counter(info_keys=["reward"]), "jrl itself uses"),
        (lambda: host_counter(info_keys=[("episode", "r")]), "expected strings"),
    ],
)
def test_a_key_that_cannot_be_recorded_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        walk(make(), 1)


def test_gymnax_records_its_info_and_renders():
    env = envs.from_gymnax("CartPole-v1", 2, info_keys=["discount"])
    state, _ = env.reset(KEY)
    state, next_, _ = env.step(state, np.zeros(2, int))
    assert next_["discount"].tolist() == [1, 1]
    catch = envs.from_gymnax("Catch-bsuite")
    for frame in (env.render(state), catch.render(catch.reset(KEY)[0])):
        assert (frame.dtype, frame.shape[2], frame.std() > 0) == (np.uint8, 3, True)


def test_an_env_that_cannot_render_says_what_it_lacks():
    for env, message in [
        (host_counter(), "Build it with render_mode='rgb_array'"),
        (jax_counter(), "give from_functions a `render`"),
        (jax_gate(), "pass render the latest state"),
    ]:
        env.reset(KEY)
        with pytest.raises(ValueError, match=message):
            env.render()


def test_describe_gives_what_stored_runs_hold():
    inner = envs.from_gymnasium("Pendulum-v1", 2, g=np.float32(2), render_mode="rgb_array")
    assert envs.describe(envs.ClipReward(envs.StepLimit(inner, np.int64(9)), high=2)) == {
        "env": "Pendulum-v1",
        "num_envs": 2,
        "transforms": [{"ClipReward": {"low": -1.0, "high": 2}}, {"StepLimit": {"steps": 9}}],
        "env_keywords": {"g": 2.0},
    }


def rewarded(function):
    wrap = gymnasium.wrappers.TransformReward
    return envs.from_gymnasium(lambda: wrap(gymnasium.make("CartPole-v1"), function))


def by_options(options):
    return lambda r: r * options.k


def gymnax_with(gravity):
    import gymnax

    return envs.from_gymnax("Pendulum-v1", params=gymnax.make("Pendulum-v1")[1].replace(g=gravity))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: envs.from_gymnasium(lambda: gymnasium.make("Pendulum-v1", g=x)),
        lambda x: envs.from_gymnasium(gymnasium.make_vec("Pendulum-v1", g=x)),
        lambda x: envs.from_gymnasium(functools.partial(toys.Counter, limit=x)),
        lambda x: envs.from_gymnasium(toys.Scripted, map=np.full(1000, x)),
        lambda x: envs.from_pettingzoo(toys.ParallelCounter, limit=x),
        gymnax_with,
        lambda x: rewarded(lambda r: r * x),
        lambda x: rewarded((lambda r: r * 2) if x == 1 else (lambda r: r + 2)),
        lambda x: rewarded(by_options(Namespace(k=x, began=time.time()))),
        lambda x: rewarded(functools.partial(np.multiply, x)),
        lambda x: rewarded(eval("lambda r: r * SCALE", {"SCALE": x})),
    ],
)
def test_describe_notices_a_changed_keyword(make):
    first, same, other = (envs.describe(make(x)) for x in (1.0, 1.0, 2.0))
    assert json.loads(json.dumps(first)) == same != other


def test_keywords_hold_nothing_that_varies_between_processes():
    keywords = {"a": {"y", "x"}, "b": object(), "c": lambda: 0, "d": np.nan, "e": pathlib.Path("m")}
    found = envs.describe(envs.from_gymnasium(toys.Scripted, **keywords))["env_keywords"]
    assert re.fullmatch(r"\S+<lambda> \(Python 3\.\d+: \w{16}\)", found.pop("c"))
    assert found == {"a": ["x", "y"], "b": "object", "d": "nan", "e": "m", "wrappers": []}


def test_an_env_from_a_factory_has_the_name_and_wrappers_that_it_was_built_with():
    def described(name, limit):
        return envs.describe(envs.from_gymnasium(lambda: gymnasium.make(name, limit)))

    assert described("MountainCar-v0", 9)["env"] == "MountainCar-v0"
    assert described("CartPole-v1", 9) == described("CartPole-v1", 9) != described("CartPole-v1", 8)
    assert envs.describe(host_counter())["env"] == "Counter"
    assert envs.describe(envs.from_pettingzoo(toys.Trio))["env"] == "Trio"


def from_options(options):
    return gymnasium.make("Pendulum-v1", g=options.g)


def pendulums(*gravities):
    makers = [functools.partial(from_options, Namespace(g=g)) for g in gravities]
    return gymnasium.vector.SyncVectorEnv(makers)


class Maze(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, options):
        self.options, self.visits, self.goal = options, np.zeros(2), random.random()

    def reset(self, *, seed=None, options=None):
        self.steps_taken = 0
        return 0, {}

    def step(self, action):
        self.visits[action] += 1
        return action, float(self.options["reward"] == "dense"), False, False, {}


class Logged(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.began, self.folder, self.rewards = time.time(), f"runs/{now()}", []

    def step(self, action):
        result = self.env.step(action)
        self.rewards.append(result[1])
        return result


def holding(**attributes):
    env = Maze({})
    vars(env).update(attributes)
    return env


gymnasium.register("Holding-v0", lambda options: holding(x=options.x), disable_env_checker=True)


def now():
    return datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")


def paying_late(reward):
    def step(t, action, key):
        return t + 1, jnp.zeros(1), jnp.where(t == 99, reward, 0.0), t == 99, False

    return envs.from_functions(lambda key: (0, jnp.zeros(1)), step, Box((1,)), Discrete(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: envs.from_pettingzoo(lambda: toys.ParallelCounter(limit=x)),
        lambda x: envs.from_gymnasium(from_options, options=Namespace(g=x, began=time.time())),
        lambda x: envs.from_gymnasium(pendulums(1, x)),
        lambda x: envs.from_gymnasium(gymnasium.wrappers.vector.ClipReward(pendulums(1), -x, x)),
        lambda x: envs.from_gymnasium(
            lambda: Logged(Maze({"reward": "dense" * x, "steps": now()}))
        ),
        lambda x: envs.from_gymnasium(lambda: (Logged, gymnasium.Wrapper)[x - 1](toys.Counter())),
        lambda x: envs.from_gymnasium(lambda: holding(walls={(0, 1), (x, x)})),
        lambda x: envs.from_gymnasium(lambda: holding(start=datetime.date(2020, x, 1))),
        lambda x: envs.from_gymnasium(lambda: holding(maze=np.random.default_rng(x).random(4))),
        lambda x: envs.from_gymnasium(lambda: type("Own", (Maze,), {"COST": x})({})),
        lambda x: envs.from_gymnasium(lambda: holding(x=x, side=random.randrange(99)), 3),
        lambda x: envs.from_gymnasium(holding, x=x, logs=f"runs/{uuid.uuid4()}"),
        lambda x: envs.from_gymnasium("Holding-v0", options=Namespace(x=x)),
        paying_late,
    ],
)
def test_a_checksum_notices_the_settings_that_no_keyword_shows(make):
    def checksum(x, earlier=None):
        with make(x) as env:
            return checksum_of(env, earlier)

    first = checksum(1)
    assert checksum(1, first).items() <= first.items()
    assert not checksum(2, first).items() <= first.items()


def test_a_checksum_leaves_out_state_and_what_only_records():
    def built(*outer):
        makers = [lambda: Logged(Maze({"reward": "dense"}))] * 2
        return gymnasium.vector.SyncVectorEnv([*makers, lambda: outer[0](makers[0]())])

    used = built(gymnasium.wrappers.RecordEpisodeStatistics)
    used.reset()
    used.step(used.action_space.sample())
    fresh = built(lambda env: env)
    first = checksum_of(envs.from_gymnasium(used))
    second = checksum_of(envs.from_gymnasium(fresh), first)
    assert first.pop("Maze.goal")
    assert first == second
