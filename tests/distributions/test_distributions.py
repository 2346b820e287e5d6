import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import stats

from jrl import networks
from jrl.distributions import Categorical, Normal, TanhNormal, masked
from jrl.specs import Box, Discrete

KEY = jax.random.key(0)
LOC = jnp.array([[0.3, -1.0, 0.0], [0.5, 0.2, 1.0]])
SCALE = jnp.array([0.5, 0.8, 0.3])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Categorical, distrax.Categorical),
        (lambda x: Normal(x, SCALE), lambda x: distrax.MultivariateNormalDiag(x, SCALE)),
    ],
)
def test_agrees_with_distrax(ours, theirs):
    action, log_prob = ours(LOC).sample_and_log_prob(seed=KEY, sample_shape=4)
    assert_allclose(log_prob, theirs(LOC).log_prob(action), rtol=1e-5)
    assert_allclose(ours(LOC).log_prob(action), log_prob, rtol=1e-5)
    assert_allclose(ours(LOC).entropy(), theirs(LOC).entropy(), rtol=1e-5)
    assert_allclose(ours(LOC).mode(), theirs(LOC).mode())
    kl = theirs(LOC).kl_divergence(theirs(-LOC))
    assert_allclose(ours(LOC).kl_divergence(ours(-LOC)), kl, rtol=1e-5)


def test_categorical_draws_only_legal_actions_at_their_rates():
    policy = Categorical(jnp.log(jnp.array([1.0, 5, 3])), mask=jnp.array([1, 0, 1]))
    counts = np.bincount(policy.sample(seed=KEY, sample_shape=(4000,)))
    assert counts[1] == 0
    assert stats.chisquare(counts[::2], [1000, 3000]).pvalue > 0.01
    assert policy.log_prob(1) == -np.inf


def test_masked_logits_reach_neither_entropy_nor_gradient():
    mask = jnp.array([[1, 0, 1], [0, 0, 0]])
    logits = jnp.array([[0, np.nan, 0], [0, 0, 0]])
    entropy, grad = jax.value_and_grad(lambda x: Categorical(x, mask).entropy().sum())(logits)
    assert_allclose(entropy, np.log(2) + np.log(3), rtol=1e-6)
    assert_allclose(grad, 0, atol=1e-6)


@pytest.mark.parametrize("action", [-1, 3, 0.5])
def test_an_action_out_of_range_scores_nan(action):
    assert np.isnan(Categorical(jnp.zeros(3)).log_prob(action))


def test_kl_of_known_categoricals():
    old, new = (
        Categorical(jnp.log(jnp.array([0.5, 0.5]))),
        Categorical(jnp.log(jnp.array([0.9, 0.1]))),
    )
    assert_allclose(old.kl_divergence(new), 0.5108, atol=1e-4)


def test_tanh_normal_is_a_density_that_its_samples_follow():
    policy = TanhNormal(jnp.array([0.4]), 0.7, low=-1.0, high=3.0)
    grid = np.linspace(-1, 3, 4001, dtype="f")
    cdf = np.cumsum(np.exp(policy.log_prob(grid[:, None]))) * 1e-3
    assert_allclose(cdf[-1], 1, atol=1e-3)
    action, log_prob = policy.sample_and_log_prob(seed=KEY, sample_shape=2000)
    assert stats.kstest(action[:, 0], lambda x: np.interp(x, grid, cdf)).pvalue > 0.01
    assert_allclose(policy.log_prob(action), log_prob, atol=1e-3)
    assert_allclose(policy.mode(), 1 + 2 * np.tanh(0.4), rtol=1e-6)


def test_a_saturated_sample_is_scored_exactly(monkeypatch):
    monkeypatch.setattr(jax.random, "normal", lambda key, shape, dtype: jnp.zeros(shape, dtype))
    action, log_prob = TanhNormal(jnp.array([12.0]), 1.0).sample_and_log_prob(seed=KEY)
    assert_allclose(log_prob, 21.6948, atol=1e-4)
    assert action < 1


def test_an_action_on_a_bound_has_a_finite_score_and_gradient():
    def score(loc):
        return TanhNormal(loc, 1.0).log_prob(jnp.array([1.0, -1.0]))

    assert np.isfinite(np.append(*jax.value_and_grad(score)(jnp.zeros(2)))).all()


@pytest.mark.parametrize("make", [Categorical, lambda x: Normal(x, 1), lambda x: TanhNormal(x, 1)])
def test_distributions_pass_through_jit_and_vmap(make):
    assert_allclose(jax.jit(jax.vmap(make))(LOC).mode(), make(LOC).mode(), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Normal(jnp.zeros((4, 1)), 1).log_prob(jnp.zeros(4)), r"\(4,\).*\(4, 1\)"),
        (lambda: Categorical(LOC).log_prob(jnp.zeros((2, 1))), r"\(2, 1\).*\(2,\)"),
        (lambda: Normal(LOC, jnp.ones((2, 1))), "'scale' has shape"),
        (lambda: Categorical(LOC, jnp.ones((2, 1))), "'mask' has shape"),
        (lambda: Normal(0.0, 1.0), "'loc' is a scalar"),
    ],
)
def test_nothing_broadcasts_by_accident(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("kind", [Categorical, distrax.Categorical])
def test_a_masked_choice_is_legal(kind):
    policy = masked(kind(LOC), np.array([[0, 1, 1], [1, 0, 0]]))
    assert policy.mode().tolist() == [2, 0]
    assert_allclose(policy.entropy()[1], 0)
    with pytest.raises(ValueError, match=r"'action_mask' has shape \(2, 2\); expected \(2, 3\)"):
        masked(kind(LOC), np.ones((2, 2)))
    with pytest.raises(ValueError, match="a Normal is not categorical"):
        masked(Normal(LOC, SCALE), np.ones((2, 3)))


def test_a_nested_mask_restricts_each_choice_of_a_joint_policy():
    spec = {"gear": Discrete(3), "lights": Discrete([2, 3]), "pedal": Box((1,))}
    policy = networks.JointActor(3, spec, hidden=(), rngs=nnx.Rngs(0))(LOC)
    # The first light has two states, so the mask's third entry for it changes nothing.
    mask = {"gear": np.array([[0, 1, 0], [0, 0, 1]]), "lights": np.array([[0, 1, 1], [1, 0, 0]])}
    legal = masked(policy, mask | {"pedal": None})
    action, log_prob = legal.sample_and_log_prob(seed=KEY, sample_shape=20)
    assert (action["gear"] == np.array([1, 2])).all()
    assert (action["lights"] == np.array([1, 0])).all()
    assert_allclose(log_prob, policy.parts[2].log_prob(action["pedal"]), rtol=1e-6)
    with pytest.raises(ValueError, match=r"'action_mask\.pedal' is the mask of no Discrete"):
        masked(policy, {"pedal": np.ones((2, 1))})
