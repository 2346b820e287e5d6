import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from jrl import collectors, envs, specs
from jrl.envs.adapters import as_mask, mask_in, successor
from jrl.specs import Box, Discrete
from tests.envs import toys
from tests.envs.adapted import assert_gate_masks, gates, host_counter, jax_gate, walk

KEY = jax.random.key(0)
GATES = gates()


@pytest.fixture(scope="module", params=GATES)
def env(request):
    with GATES[request.param]() as env:
        yield env


def test_masks_belong_to_their_observations(env):
    assert_gate_masks(env)


def test_masks_pass_through_transforms_and_time_limits(env):
    # With as many frames as actions, no shape tells the two axes apart.
    stacked = envs.FrameStack(envs.StepLimit(envs.ClipReward(env), 2), 3)
    assert_gate_masks(envs.EpisodeStatistics(stacked))


def test_check_acts_legally(env):
    assert envs.check(envs.NormalizeObservation(env), steps=8) is None


def test_a_jax_envs_mask_is_found_inside_jit():
    env = envs.FrameStack(jax_gate(), 3)
    _, observation = env.reset(KEY)
    mask = jax.jit(functools.partial(envs.action_mask, env))(observation)
    np.testing.assert_array_equal(mask, np.arange(3) != observation["observation"][:, 1, :1])


def test_a_float_mask_survives_normalisation():
    _, mask, next_ = walk(envs.NormalizeObservation(jax_gate(dtype=np.float32)), 4)
    assert (mask.sum(-1) == 2).all()
    assert (next_["reward"] == 1).all()


def test_taxi_has_the_masks_of_its_states():
    observation, mask, _ = walk(envs.from_gymnasium("Taxi-v4", 2), 20)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    expected = [taxi.action_mask(state) for state in observation.ravel()]
    np.testing.assert_array_equal(mask.reshape(-1, 6), expected)


@pytest.mark.parametrize(
    "make",
    [
        host_counter,
        lambda: envs.from_gymnasium(toys.Gate, masks=False),
        lambda: envs.from_gymnasium(toys.Gate, masks=False, where="observation"),
        lambda: jax_gate(masks=False),
    ],
)
def test_an_env_without_masks_has_none(make):
    env = make()
    assert "action_mask" not in env.extras_spec
    assert envs.action_mask(env, env.reset(KEY)[1]) is None


def test_looking_for_masks_costs_no_reset_of_a_rollout():
    class Counting(toys.Counter):
        resets = 0

        def reset(self, **options):
            Counting.resets += 1
            return super().reset(**options)

    env = envs.ClipReward(envs.from_gymnasium(Counting))
    env.reset(KEY)
    assert (set(env.extras_spec), Counting.resets) == ({"raw_reward"}, 1)


def test_a_mask_that_an_own_env_does_not_declare_is_refused():
    inner = envs.from_gymnasium(toys.Gate, masks=False, where="observation")

    class Own(envs.Env):
        num_envs, jittable = 1, False
        observation_spec, action_spec = inner.observation_spec, inner.action_spec

        def reset(self, key):
            return (), inner.reset(key)[1]

        def step(self, state, action, truncate=None):
            _, observation = self.reset(KEY)
            flag = np.zeros(1, bool)
            return (), successor(observation, np.zeros(1, "f"), flag, flag), observation

    for use in (envs.check, lambda env: collectors.start(env, KEY)):
        with pytest.raises(ValueError, match=r"must give 'next\.action_mask' too"):
            use(Own())


def test_a_policy_that_cannot_see_the_masks_is_refused():
    with pytest.raises(TypeError, match="Give it the keyword 'action_mask'"):
        collectors.rollout(
            envs.from_gymnasium(toys.Gate), lambda x, key: x[:, 0].astype(int), KEY, 1
        )


class Told(gymnasium.Env):
    """Gives the masks that it is told to: one at a reset, and one in a step."""

    observation_space = spaces.Discrete(1)

    def __init__(self, space, first, later):
        self.action_space = space
        self.first, self.later = ({} if m is None else {"action_mask": m} for m in (first, later))

    def reset(self, *, seed=None, options=None):
        return 0, self.first

    def step(self, action):
        return 0, 0.0, False, False, self.later


@pytest.mark.parametrize("vector", [False, True])
def test_gymnasiums_masks_of_nested_spaces(vector):
    space = spaces.Dict(
        push=spaces.Box(-1, 1), pick=spaces.MultiDiscrete([2, 3]), go=spaces.Discrete(2)
    )
    given = {"push": None, "pick": (np.array([0, 1], "b"), np.array([1, 0, 1], "b"))}
    make = functools.partial(Told, space, given, given)
    env = envs.from_gymnasium(SyncVectorEnv([make]) if vector else make)
    _, mask, next_ = walk(env, 1)
    for found in (mask, next_["action_mask"]):
        assert jax.tree.map(lambda x: x[0, 0].tolist(), found) == {
            "push": None,
            "pick": [[0, 1, 0], [1, 0, 1]],
            "go": [1, 1],
        }
    assert envs.check(env, steps=2) is None


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ([1, 0], [1, 0], r"'info.action_mask' has shape \(2,\); expected \(3,\)"),
        ("left", "left", "'info.action_mask' is 'left'"),
        ([1, 0, 0], None, "missing within an episode"),
        (None, [1, 0, 0], "has appeared"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_refused_with_advice_that_works(first, later, message):
    make = functools.partial(Told, spaces.Discrete(3), first, later)
    with pytest.raises(ValueError, match=f"{message}.*masks=False"):
        walk(envs.from_gymnasium(make), 1)
    assert walk(envs.from_gymnasium(make, masks=False), 1)[1] is None


def test_an_absent_agent_may_do_anything():
    class Masked(toys.Trio):
        def action_space(self, agent):
            return super().action_space(agent) if agent == "c" else spaces.Discrete(3)

        def reset(self, seed=None, options=None):
            return super().reset()[0], self.infos()

        def step(self, actions):
            assert all(actions[name] == 2 for name in self.agents if name != "c")
            return *super().step(actions)[:4], self.infos()

        def infos(self):
            return {name: {"action_mask": [0, 0, 1]} for name in self.agents if name != "c"}

    _, mask, _ = walk(envs.from_pettingzoo(Masked), 4)
    assert mask["c"] is None
    assert mask["a"][:, 0].sum(-1).tolist() == [1, 1, 1, 1]
    assert mask["b"][:, 0].sum(-1).tolist() == [1, 3, 3, 1]


@pytest.mark.parametrize(
    ("given", "spec", "expected"),
    [
        ([0, 0, 0], Discrete(3), [1, 1, 1]),
        (np.eye(2), Discrete(4), [1, 0, 0, 1]),
        (np.array([0.0, 1.0]), Discrete(2, (1,)), [[0, 1]]),
        (np.array([[0, 0, 1], [0, 0, 1]]), Discrete([2, 3]), [[1, 1, 0], [0, 0, 1]]),
        (np.array([1, 0, 0, 1]), Discrete([2, 2]), [[1, 0], [0, 1]]),
        ([0, 1], (Box(), Discrete(2)), (None, [0, 1])),
    ],
)
def test_every_form_of_mask_has_one_layout(given, spec, expected):
    assert jax.tree.map(np.ndarray.tolist, as_mask(given, spec)) == expected


def test_mask_in_finds_a_mask_wherever_it_lies():
    mask = np.array([[False, True]])
    entry = {"action_mask": mask, "x": np.zeros((1, 5))}
    assert mask_in({"x": mask}, Discrete(2)) is mask_in(entry, Box()) is None
    np.testing.assert_array_equal(mask_in({"agents": entry, "state": mask}, Discrete(2)), mask)
    np.testing.assert_array_equal(mask_in({"action_mask": mask[0]}, Discrete(2)), mask[0])
    stacked = {"action_mask": jnp.stack([~mask, mask], -1)}
    np.testing.assert_array_equal(mask_in(stacked, Discrete(2)), mask)
    over_time = mask_in({"action_mask": mask[None]}, Discrete(2), {"action_mask": Box((2,), bool)})
    np.testing.assert_array_equal(over_time, mask[None], strict=True)
    team = mask_in(({}, entry), ({"action": Discrete(3)}, {"action": Discrete(2)}))
    assert [agent["action"].tolist() for agent in team] == [[[1, 1, 1]], [[0, 1]]]
    with pytest.raises(ValueError, match="one array; expected a mask for each"):
        mask_in(entry, (Discrete(2), Discrete(2)))


def test_sampling_is_uniform_over_the_legal_actions():
    spec = {"push": Box(low=0, high=1), "pick": Discrete([2, 4])}
    rows = np.broadcast_to([[0, 0, 1, 1], [1, 0, 1, 1]], (3000, 2, 4))
    drawn = jax.jit(lambda m: specs.sample(spec, KEY, (3000,), m))({"push": None, "pick": rows})
    specs.check(spec, drawn, (3000,))
    shares = [np.bincount(column, minlength=4) / 3000 for column in drawn["pick"].T]
    np.testing.assert_allclose(shares, [[0.5, 0.5, 0, 0], [1 / 3, 0, 1 / 3, 1 / 3]], atol=0.03)
    assert shares[1][1] == 0
    with pytest.raises(ValueError, match=r"'mask' has shape \(3,\); expected \(2, 3\)"):
        specs.sample(Discrete(3), KEY, (2,), np.ones(3))
