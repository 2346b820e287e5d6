"""What is particular to the agents that learn from replay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jrl
from jrl.agents import SAC, TD3, TQC, CrossQ, DroQ, Rainbow
from jrl.networks import MLP
from jrl.specs import Box, Discrete
from tests.agents import tiny
from tests.agents.helpers import KEY, ONLINE, moved, one_update, train, weights_of
from tests.training.tasks import bits


def test_td3_moves_its_actor_and_targets_every_other_update():
    agent = TD3(hidden=(32,))
    first, second = one_update(agent, False)
    _, third = one_update(agent, False, second)
    assert moved(first.nets.critic, second.nets.critic)
    assert not moved((first.nets.actor, first.targets), (second.nets.actor, second.targets))
    assert moved(second.nets.actor, third.nets.actor)
    assert moved(second.targets, third.targets)


def test_droq_moves_its_targets_at_each_update_and_its_actor_after_the_delay():
    agent = DroQ(hidden=(4,), policy_delay=2)
    first, second = one_update(agent, False)
    _, third = one_update(agent, False, second)
    assert moved(first.targets, second.targets)
    assert not moved(*((state.nets.actor, state.nets.log_alpha) for state in (first, second)))
    assert moved(second.nets.actor, third.nets.actor)
    assert moved(second.nets.log_alpha, third.nets.log_alpha)


@pytest.mark.parametrize(("kind", "scale"), [(TD3, 0.1), (CrossQ, 0.01), (TQC, 0.01), (DroQ, 0.01)])
def test_last_layers_begin_small_but_not_in_a_preset(kind, scale):
    agent, specs = kind(hidden=(4,)), (Box((2,)), Box((1,), low=-1, high=1))
    small, usual = (
        jrl.agents.trainable(x.init(KEY, *specs).nets)
        for x in (agent, agent.replace(output_scale=1.0))
    )
    for role in ("actor", "critic"):
        for name, weight in small[role].items():
            factor = scale if name.endswith("layers.1.kernel") else 1
            assert_allclose(weight, factor * usual[role][name], rtol=1e-6)
    assert {kind.preset(name).output_scale for name in kind.presets()} == {1}


def test_rlpd_has_layer_norm_in_its_ten_critics_only():
    weights = weights_of(SAC.preset("rlpd", hidden=(4,), critic_hidden=[6]))
    assert weights["critic"]["critic.members.mlp.norms.0.scale"].shape == (10, 6)
    assert not any(".norms." in name for name in weights["actor"])


def test_crossq_keeps_its_statistics_in_its_checkpoints_and_its_policy(tmp_path):
    agent, env = CrossQ(**ONLINE), tiny.make(False)
    run = train(agent, env, steps=64, directory=tmp_path)
    nets = run.state.agent.nets
    assert run.state.agent.targets is None
    assert nets.critic.members.mlp.norms[0].updates[...].tolist() == [8, 8]
    assert nets.actor.mlp.norms[0].mean[...].any()
    assert bits(jrl.training.load_policy(tmp_path)) == bits(run.policy)
    assert bits(train(agent, env, steps=64, directory=tmp_path).state) == bits(run.state)


@pytest.mark.parametrize("final", [False, True])
def test_crossqs_renorm_is_on_the_input_and_after_each_activation(final):
    options = {"batch_norm": "crossq", "activate_final": final}
    net = MLP(3, 2, hidden=(5, 4), rngs=nnx.Rngs(0), **options)
    x = np.random.default_rng(0).normal(3, 0.1, (16, 3)).astype("f")

    def standardized(x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3)

    expected = standardized(x)
    for layer in net.layers:
        expected = expected @ np.asarray(layer.kernel[...])
        if final or layer is not net.layers[-1]:
            expected = standardized(np.maximum(expected, 0))
    assert_allclose(net.call_and_update(x)[0], expected, atol=1e-4)


def test_crossq_has_the_authors_renorm_in_its_actor_and_its_critics():
    specs = Box((11,)), Box((3,), low=-1, high=1)
    nets = jax.eval_shape(lambda: CrossQ.preset("mujoco").init(KEY, *specs)).nets
    actor, critic = nets.actor.mlp.norms, nets.critic.members.mlp.norms
    assert [norm.features for norm in (*actor, *critic)] == [11, 256, 256, 14, 2048, 2048]
    found = {(x.momentum, x.epsilon, x.warmup_steps, x.max_r, x.max_d) for x in (*actor, *critic)}
    assert found == {(0.99, 1e-3, 100_000, 3, 5)}


@pytest.mark.parametrize("kind", [SAC, TQC, CrossQ, functools.partial(SAC, sub_sample_len=2)])
def test_a_target_entropy_for_each_dimension_is_multiplied_by_the_actions_size(kind):
    flags = dict.fromkeys(("done", "terminated"), np.zeros(4, bool))
    observation = np.eye(4, 2, dtype="f")
    after = {"observation": observation, "reward": np.ones(4, "f")} | flags
    batch = {"observation": observation, "action": np.zeros((4, 3), "f"), "next": after}
    agent = kind(hidden=(4,), alpha_init=2.0)
    state = agent.init(KEY, Box((2,)), Box((3,), low=-1, high=1))
    half, same, usual = (
        agent.replace(target_entropy=entropy).loss(state, batch, KEY)[1]["loss_alpha"]
        for entropy in (SAC.preset("rlpd").target_entropy, -1.5, None)
    )
    assert half == same != usual


@pytest.mark.parametrize(("support", "fits"), [((-10.0, 0.0, 5), False), ((0.0, 100.0, 5), True)])
def test_a_support_that_cuts_off_most_targets_raises(support, fits):
    def step(state, action, key):
        return state, state, 50.0, True, False

    env = jrl.envs.from_functions(lambda key: (jnp.ones(1),) * 2, step, Box((1,)), Discrete(2), 8)
    agent = Rainbow(**ONLINE, support=support)
    if fits:
        assert train(agent, env, steps=64).metrics["outside_support"][-1] == 0
    else:
        with pytest.raises(ValueError, match=r"'support' .* cuts off 100% of the targets"):
            train(agent, env, steps=64)


def test_a_categorical_network_is_not_trained_as_quantiles():
    nets = jrl.Networks(q=jrl.networks.CategoricalQ(2, 2, hidden=(), rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="a CategoricalQ needs a 'support'"):
        one_update(Rainbow(networks=nets), True)
