"""Values worked out by hand, the papers' forms, and each kind of network."""

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jrl
from jrl import losses, networks
from jrl.distributions import Categorical, Normal
from tests.losses.problems import OBS, batch_for, call, nets_for

IDENTITY = jrl.Networks(q=Partial(jnp.asarray))  # The observation is the Q-values.


def tabular(q, next_q, reward=0.0, **extra):
    rows = len(q)
    after = {"observation": jnp.array(next_q), "reward": jnp.full(rows, reward)}
    after["terminated"] = jnp.zeros(rows)
    return {"observation": jnp.array(q), "action": jnp.zeros(rows, int), "next": after} | extra


def test_an_illegal_action_stays_out_of_the_target():
    batch = tabular([[0.0, 0.0]], [[5.0, 1.0]])
    batch["next"]["action_mask"] = jnp.array([[0, 1]])
    assert losses.dqn(IDENTITY, IDENTITY, batch, gamma=1.0)[0] == 1


def test_importance_weights():
    batch = tabular([[1.0, 0], [2, 0]], np.zeros((2, 2)), priority_weight=jnp.array([1, 0.25]))
    assert_allclose(losses.dqn(IDENTITY, IDENTITY, batch)[0], 1.6)
    total, info = losses.dqn(IDENTITY, IDENTITY, batch, normalize_weights=False, priority="l1")
    assert (total, info["td_error"].tolist()) == (1, [1, 2])


def test_discrete_cql_weighs_a_penalty_over_legal_actions():
    legal = jnp.array([[1, 1, 0]])
    batch = tabular([[1.0, 1.0, 9.0]], [[0.0, 0.0, 9.0]], action_mask=legal)
    batch["next"]["action_mask"] = legal
    info = losses.discrete_cql(IDENTITY, IDENTITY, batch, min_q_weight=3.0)[1]
    assert_allclose([info["loss_cql"], info["loss_qvalue"]], [3 * np.log(2), 0.5], rtol=1e-6)


def test_c51_lets_the_target_network_choose_and_projects_on_uneven_atoms():
    high_first = jnp.array(
        [[-99.0, 0], [-99, -99], [0, -99]]
    )  # Action 0 returns 4, and 1 returns 0.
    nets = jrl.Networks(q=Partial(lambda s: s))
    targets = jrl.Networks(q=Partial(lambda s: s[..., ::-1]))
    p = np.array([0.2, 0.3, 0.5])
    batch = tabular([np.log(p)[:, None].repeat(2, 1)], [high_first])
    options = {"support": jnp.array([0.0, 1, 4]), "gamma": 0.5}
    rainbow = losses.distributional_dqn(nets, targets, batch, **options)[0]
    c51 = losses.distributional_dqn(nets, targets, batch, double_dqn=False, **options)[0]
    assert_allclose([rainbow, c51], [-np.log(p[0]), -np.log(p) @ [0, 2 / 3, 1 / 3]], rtol=1e-5)


def test_a_column_of_advantages_does_not_broadcast():
    nets = jrl.Networks(actor=Partial(Categorical), value=Partial(lambda s: s[..., 0]))
    p = np.exp([-1.0, -2.0])
    batch = {"observation": np.log([p, 1 - p]).T, "action": np.zeros(2, int)}
    batch |= {"advantage": np.array([[1.0], [3.0]]), "value_target": np.zeros(2)}
    assert_allclose(losses.reinforce(nets, batch)[1]["loss_actor"], 3.5, rtol=1e-6)


def test_the_kl_penalty_is_alive():
    batch = {"observation": np.log([[0.9, 0.1]]), "logits": np.log([[0.5, 0.5]])}
    batch |= dict.fromkeys(("action", "action_log_prob", "advantage"), np.zeros(1))
    nets = jrl.Networks(actor=Partial(Categorical))
    info = losses.ppo_kl(nets, batch, critic_coeff=None, dtarg=1.0)[1]
    assert_allclose(
        [info["kl"], info["loss_objective"], info["beta"]], [0.5108] * 2 + [0.5], atol=1e-4
    )


def test_an_infinite_clip_range_leaves_the_plain_surrogate():
    nets, batch = nets_for("ppo"), batch_for("ppo")
    unclipped = call("ppo", nets, batch, clip_epsilon=np.inf)[0]
    assert_allclose(unclipped, call("ppo_kl", nets, batch, beta=0.0)[0], rtol=1e-6)


def test_advantages_are_normalised_over_valid_samples_only():
    nets, batch = nets_for("ppo"), batch_for("ppo")
    options = {"normalize_advantage": True, "entropy_bonus": False}
    padded = call("ppo", nets, batch | {"mask": np.arange(6) < 4}, **options)[1]
    cut = call("ppo", nets, jax.tree.map(lambda x: x[:4], batch), **options)[1]
    assert_allclose(list(padded.values()), list(cut.values()), rtol=1e-5, atol=1e-6)


def test_the_entropy_target_counts_the_last_axis_only():
    info = call("sac", nets_for("sac"), batch_for("sac", (8, 3)))[1]
    assert_allclose(info["entropy"] - info["loss_alpha"] / -0.5, -2, rtol=1e-5)


def test_cql_warms_up_by_cloning_instead_of_improving():
    nets, batch = nets_for("cql"), batch_for("cql")
    for warming, actor_term in ((True, "loss_actor_bc"), (False, "loss_actor")):
        total, info = call("cql", nets, batch, bc_warmup=warming)
        terms = ("loss_qvalue", "loss_cql", "loss_alpha", actor_term)
        assert_allclose(total, sum(info[name] for name in terms), rtol=1e-6)


def test_redq_in_the_authors_form():
    nets, batch = nets_for("redq"), batch_for("redq")
    usual, paper = (call("redq", nets, batch, form=form)[1] for form in ("torchrl", "paper"))
    assert_allclose(paper["loss_qvalue"], 2 * usual["loss_qvalue"], rtol=1e-6)
    assert_allclose(paper["loss_alpha"] / -0.5, usual["loss_alpha"] / np.exp(-0.5), rtol=1e-6)


def test_td3_noise_can_follow_the_action_range():
    nets, batch, wide = nets_for("td3"), batch_for("td3"), {"low": -4.0, "high": 4.0}
    scaled = call("td3", nets, batch, scale_noise=True, **wide)[0]
    assert_allclose(scaled, call("td3", nets, batch, policy_noise=0.8, noise_clip=2.0, **wide)[0])


def test_targets_move_once_per_update_and_only_for_their_roles():
    nets, targets = jrl.Networks(q=1.0, actor=1.0, count=7), jrl.Networks(q=0.0, count=0)
    moved = jax.lax.fori_loop(0, 8, lambda _, t: losses.soft_update(nets, t, tau=0.005), targets)
    assert_allclose([moved.q, moved.count], [0.039307, 7], atol=1e-6)
    copies = [losses.periodic_update(nets, targets, step, period=3).q for step in (1, 2, 3, 4)]
    assert copies == [0, 0, 1, 0]
    with pytest.raises(ValueError, match=r"'targets.value' has shape \(\); 'nets' has nothing"):
        losses.soft_update(nets, jrl.Networks(value=0.0))
    for update, rest in ((losses.soft_update, ()), (losses.periodic_update, (3,))):
        exported = jax.export.export(update, platforms=["cuda", "tpu"])(nets, targets, *rest)
        assert exported.platforms == ("cuda", "tpu")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_target_of_sixteen_bits_reaches_the_online_network(dtype):
    online = jnp.asarray(1.3, dtype)
    first = losses.soft_update(online, jnp.ones((), dtype), tau=0.005)
    last = jax.lax.fori_loop(1, 5000, lambda _, t: losses.soft_update(online, t, tau=0.005), first)
    assert_allclose(last, float(online), rtol=1e-4)
    assert losses.periodic_update(online, first, 2, period=2) == online


def test_each_key_of_a_window_is_cleared_by_its_own_mask():
    steps = {"observations": [[1.0], [2.0]], "actions": [3.0, 4.0], "terminals": [0, 1]}
    dataset = jrl.datasets.load(steps | {"rewards": [0, 0], "timeouts": [0, 0]})
    batch = losses.clear_padding(dataset.windows(history=2, horizon=2)[:])
    assert batch["observation"].reshape(2, 2).tolist() == [[0, 1], [1, 2]]
    assert batch["action"].reshape(2, 3).tolist() == [[0, 3, 4], [3, 4, 0]]
    action = batch["action"].reshape(2, 3)
    with pytest.raises(ValueError, match=r"'mask' is a dict.*batch\['mask'\]\['action'\]"):
        losses.batch_mean(action, batch)
    assert losses.batch_mean(action, batch | {"mask": batch["mask"]["action"]}) == 3.5


def test_nnx_linen_and_plain_functions_give_one_loss_and_gradient():
    linear = nnx.Linear(OBS, 2, rngs=nnx.Rngs(0))
    params = {"bias": linear.bias[...], "kernel": linear.kernel[...]}
    kinds = [
        linear,
        Partial(nn.Dense(2).apply, {"params": params}),
        Partial(lambda p, x: x @ p["kernel"] + p["bias"], params),
    ]
    step = jax.value_and_grad(lambda nets: call("dqn", nets, batch_for("dqn"))[0])
    first, *others = (jax.tree.leaves(step(jrl.Networks(q=q))) for q in kinds)
    for other in others:
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6), first, other)


class SharedTrunk(nnx.Module):
    def __init__(self, rngs):
        self.trunk = networks.MLP(OBS, 4, hidden=(), activate_final=True, rngs=rngs)
        self.policy_head = networks.TanhGaussianActor(4, 2, hidden=(), rngs=rngs)
        self.q_heads = networks.Ensemble(
            [networks.Critic(4, 2, hidden=(), rngs=rngs) for _ in "ab"]
        )
        self.log_alpha = nnx.Param(jnp.zeros(()))

    def actor(self, observation):
        return self.policy_head(self.trunk(observation))

    def critic(self, observation, action):
        return self.q_heads(self.trunk(observation), action)


def test_a_shared_trunk_learns_from_both_terms_and_each_head_from_its_own():
    model, batch = SharedTrunk(nnx.Rngs(0)), batch_for("sac")

    def terms(model):
        info = call("sac", model, batch)[1]
        return info["loss_actor"], info["loss_qvalue"]

    def trained(grads):
        parts = ("trunk", "policy_head", "q_heads")
        return {part for part in parts if any(map(np.any, jax.tree.leaves(getattr(grads, part))))}

    by_actor, by_critic = map(trained, jax.jit(jax.jacrev(terms))(model))
    assert (by_actor, by_critic) == ({"trunk", "policy_head"}, {"trunk", "q_heads"})


@pytest.mark.parametrize("name", ["ppo", "ppo_kl"])
@pytest.mark.parametrize("discrete", [False, True])
def test_distrax_distributions_work(name, discrete):
    batch = batch_for(name, size=OBS)
    batch |= {"logits": batch["loc"], "action": np.arange(6) % OBS} if discrete else {}
    actors = (
        (Categorical, lambda s: distrax.Categorical(s))
        if discrete
        else (lambda s: Normal(s, 1 + s), lambda s: distrax.MultivariateNormalDiag(s, 1 + s))
    )
    ours, theirs = (
        call(name, jrl.Networks(actor=Partial(actor)), batch, critic_coeff=None)[0]
        for actor in actors
    )
    assert_allclose(ours, theirs, rtol=1e-5)


def test_quantile_dqn_bootstraps_a_time_out_and_weighs_each_side_of_a_quantile():
    batch = tabular([[[0.0], [4.0]]] * 2, [[[2.0], [2.0]]] * 2)
    batch["next"] |= {"terminated": jnp.array([0, 1]), "done": jnp.ones(2)}
    loss, info = losses.quantile_dqn(IDENTITY, IDENTITY, batch, gamma=1.0, reduction="none")
    assert_allclose(loss, [0.25 * 1.5 + 0.25 * 1.5, 0.25 * 3.5])
    assert_allclose(info["td_error"], [2, 2])


def test_cal_ql_stops_pushing_the_policys_actions_down_below_the_datas_return():
    """Q is one constant, and every candidate has the density 1."""

    class Flat:
        def sample_and_log_prob(self, *, seed, sample_shape=()):
            return jnp.zeros((*sample_shape, 6, 2)), jnp.zeros((*sample_shape, 6))

        def sample(self, *, seed):
            return jnp.zeros((6, 2))

        def log_prob(self, action):
            return jnp.zeros(6)

    actor = Partial(lambda observation: Flat())
    critic = Partial(lambda q, observation, action: jnp.full((1, *action.shape[:-1]), q))

    @jax.jit
    @jax.value_and_grad
    def penalty(q, floor):
        nets = jrl.Networks(actor=actor, critic=Partial(critic, q), log_alpha=0.0)
        batch = batch_for("cql") | {"reward_to_go": jnp.full(6, floor)}
        options = {"calibrate": True, "num_random": 1, "low": 0.0}
        return call("cql", nets, batch, **options)[1]["loss_cql"]

    assert_allclose(penalty(0.0, -1.0), [np.log(3), 0], atol=1e-6)
    assert_allclose(penalty(0.0, -np.inf), [np.log(3), 0], atol=1e-6)
    assert_allclose(penalty(0.0, np.log(2)), [np.log(5), 1 / 5 - 1], atol=1e-6)


def test_td3_bc_can_measure_its_cloning_error_in_halves_of_the_range():
    def error(**options):
        info = call(
            "td3_bc", nets_for("td3_bc"), batch_for("td3_bc"), low=-1.0, high=3.0, **options
        )
        return info[1]["bc_loss"]

    assert_allclose(error(scale_cloning=True), error() / 4, rtol=1e-6)


def test_nan_in_a_terminal_successor_stays_out_of_crossqs_statistics():
    small = {"hidden": (4,), "batch_norm": "batch", "rngs": nnx.Rngs(0)}
    nets = nets_for("crossq").replace(critic=networks.Ensemble([networks.Critic(OBS, 2, **small)]))
    batch = batch_for("crossq")
    batch["next"]["observation"][0] = np.nan
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(call("crossq", nets, batch)))


def test_padding_stays_out_of_crossqs_statistics():
    small = {"hidden": (4,), "batch_norm": "crossq", "rngs": nnx.Rngs(0)}
    nets = nets_for("crossq").replace(actor=networks.TanhGaussianActor(OBS, 2, **small))
    batch = batch_for("crossq") | {"mask": np.arange(6) % 2 == 0}
    norm = call("crossq", nets, batch)[1]["statistics"]["actor"].mlp.norms[0]
    assert_allclose(norm.mean[...], 0.01 * batch["observation"][::2].mean(0), rtol=1e-4)


@pytest.mark.parametrize("name", ["td3_bc", "cql"])
def test_the_bounds_are_the_actors_unless_they_are_given(name):
    bounds = {"low": np.array([2.0, -1.0]), "high": np.array([6.0, 1.0])}
    actor = type(nets_for(name).actor)(OBS, 2, **bounds, hidden=(4,), rngs=nnx.Rngs(0))
    nets, batch = nets_for(name).replace(actor=actor), batch_for(name)
    unit = {"low": -np.ones(2), "high": np.ones(2)}
    own, given, other = (call(name, nets, batch, **x)[0] for x in ({}, bounds, unit))
    assert own == given != other
