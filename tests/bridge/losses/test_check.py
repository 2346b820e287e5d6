"""`bridge.from_loss` gives the module's numbers or refuses, at the conversion and afterwards."""

import copy
import pickle
import threading

import jax
import numpy as np
import optax
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded, Categorical
from torchrl.objectives import ValueEstimators

import bridge
import jrl
from tests.bridge.losses.test_from_loss import (
    KEY,
    compare,
    critic,
    squashed_actor,
    value,
    with_module,
)
from tests.parity import twins
from tests.parity.test_losses import assert_close
from tests.parity.twins import ACT, OBS, B, N, build

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AGENTS = 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear(inputs, outputs, read="observation", write="action"):
    return TensorDictModule(nn.Linear(inputs, outputs), [read], [write])


def q_network():
    return modules.QValueActor(nn.Linear(OBS, N), spec=Categorical(N))


def choosing(*stages, key="action"):
    return modules.ProbabilisticActor(
        TensorDictSequential(*stages),
        {"logits": stages[-1].out_keys[0]},
        [key],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def refused(module, example, message):
    with pytest.raises(ValueError, match=rf"(?s){message}.*bridge\.jit"):
        bridge.from_loss(module, example)


def test_memory_is_refused_even_on_an_example_of_one_first_step():
    step = TensorDict(observation=torch.zeros(OBS), is_init=torch.ones(1, dtype=torch.bool))
    sizes = {"input_size": OBS, "hidden_size": 4, "in_key": "observation", "out_key": "hidden"}
    step["recurrent_state_h"], step["recurrent_state_c"] = torch.zeros(2, 1, 4)
    step["recurrent_state"] = torch.zeros(1, 4)
    q = TensorDictSequential(
        modules.LSTMModule(**sizes),
        linear(4, N, "hidden", "action_value"),
        modules.QValueModule(spec=Categorical(N)),
    )
    refused(objectives.DQNLoss(q, action_space="categorical"), step, "'loss'.*memory of its LSTM")
    actor = choosing(modules.GRUModule(**sizes), linear(4, N, "hidden", "logits"))
    refused(objectives.ClipPPOLoss(actor, value()), step, "'loss_.*memory of its GRUModule")


class Logged(objectives.DQNLoss):
    """It computes what its base class does, and holds something that cannot be copied."""

    def forward(self, td):
        with self.lock:
            return super().forward(td)


class ClippedRewards(objectives.DQNLoss):
    def forward(self, td):
        return super().forward(
            td.clone().set(("next", "reward"), td["next", "reward"].clamp(max=20))
        )


class EndsAtTimeOuts(objectives.DQNLoss):
    def forward(self, td):
        return super().forward(td.clone().set(("next", "terminated"), td["next", "done"]))


class NoTarget(objectives.DQNLoss):
    def forward(self, td):
        self.target_value_network_params.data.update_(self.value_network_params.data)
        return super().forward(td)


class HalfTheGradient(objectives.DQNLoss):
    def forward(self, td):
        return super().forward(td).apply(lambda loss: (loss + loss.detach()) / 2)


class Penalised(objectives.DQNLoss):
    def forward(self, td):
        return super().forward(td).set("loss_size", sum(x.norm() for x in self.parameters()))


class Scheduled(objectives.DQNLoss):
    _calls = 0

    def forward(self, td):
        self._calls += 1
        return super().forward(td) * (1 if self._calls < 1000 else 2)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (ClippedRewards, "'loss' is .* ClippedRewards's own forward"),
        (EndsAtTimeOuts, "'loss' is"),
        (NoTarget, "'loss' is"),
        (HalfTheGradient, r"the gradient of 'loss' for 'value_network_params\."),
        (Penalised, "'loss_size' is a term of the module alone"),
        (Scheduled, "changes its 'calls'"),
    ],
)
def test_a_subclass_that_computes_something_else_is_refused_and_left_as_it_was(kind, message):
    module = kind(q_network(), action_space="categorical")
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter.data.zero_())

    def state():
        grads = [x.grad for x in module.parameters()]
        tensors = {k: x for k, x in module.state_dict().items() if isinstance(x, torch.Tensor)}
        return copy.deepcopy((tensors, grads, torch.get_rng_state()))

    before, attributes = state(), dict(vars(module))
    refused(module, TensorDict(observation=torch.zeros(OBS)), message)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert vars(module).keys() == attributes.keys()
    assert all(value is attributes[name] for name, value in vars(module).items())


def test_a_subclass_that_computes_the_same_converts():
    module = Logged(q_network(), action_space="categorical")
    module.lock = threading.Lock()
    compare(with_module("dqn", lambda: module))


def test_a_layer_of_zeros_hides_nothing():
    q = q_network()
    nn.init.zeros_(q[0].module.weight), nn.init.zeros_(q[0].module.bias)
    q[1].register_forward_pre_hook(
        lambda _, td: td[0].set("action_value", 2 * td[0]["action_value"])
    )
    module = objectives.DQNLoss(q, action_space="categorical")
    refused(module, TensorDict(observation=torch.zeros(OBS)), "'loss' is")


class Shifted(modules.ProbabilisticActor):
    def get_dist(self, td, *more):
        policy = super().get_dist(td, *more)
        return torch.distributions.Categorical(logits=policy.logits + torch.arange(N))


def test_each_step_of_the_actor_is_kept():
    bounds = Bounded(-0.1, 0.2, (ACT,))
    safe = modules.ProbabilisticActor(
        linear(OBS, ACT, write="param"), ["param"], spec=bounds, safe=True
    )
    pair = with_module("ddpg", lambda: objectives.DDPGLoss(safe, critic()))
    compare(pair)
    alone = bridge.from_module(safe, pair.td)(pair.td["observation"].numpy())
    assert_close(alone, safe(pair.td.clone())["action"], 1e-5, "from_module")

    kind = {"distribution_class": torch.distributions.Categorical}
    actor = Shifted(linear(OBS, N, write="logits"), ["logits"], **kind)
    compare(with_module("a2c", lambda: objectives.A2CLoss(actor, value()), ["categorical"]))


def on_a_trunk():
    trunk = linear(OBS, 4, write="hidden")
    q = modules.ValueOperator(modules.MLP(4 + ACT, 1, num_cells=[]), ["hidden", "action"])
    actor = TensorDictSequential(trunk, linear(4, ACT, "hidden"))
    options = {"bounds": (-1.0, 1.0), "separate_losses": True}
    return with_module(
        "td3", lambda: objectives.TD3Loss(actor, TensorDictSequential(trunk, q), **options)
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build("discrete_cql"), "'loss_qvalue' bootstraps from the target"),
        (lambda: build("ppo_kl", ["categorical"]), "'loss_objective' has one beta"),
        (on_a_trunk, "the target of the shared trunk moves"),
    ],
)
def test_a_deliberate_difference_is_the_users_choice(make, message):
    pair = make()
    refused(pair.theirs, pair.td, f"{message}.*accept_differences=True")
    nets, targets, loss = bridge.from_loss(pair.theirs, pair.td, accept_differences=True)
    assert np.isfinite(loss(nets, targets, bridge.to_jax(pair.td), KEY)[0])


def test_accepting_differences_accepts_no_others():
    class Doubled(objectives.DiscreteCQLLoss):
        def forward(self, td):
            return 2 * super().forward(td)

    module = Doubled(q_network(), action_space="categorical")
    with pytest.raises(ValueError, match="'loss_cql' is"):
        bridge.from_loss(module, twins.transitions((), True), accept_differences=True)


def test_an_entry_that_the_example_lacks_is_refused_when_it_would_differ():
    class Unweighted(objectives.DiscreteIQLLoss):
        def forward(self, td):
            return super().forward(
                td.set(("next", "reward"), td["next", "reward"] * ("priority_weight" not in td))
            )

    pair = build("discrete_iql", ("steps", "weights"))
    pair.theirs.__class__ = Unweighted
    plain = pair.td.exclude("steps_to_next_obs", "priority_weight")
    nets, targets, loss = bridge.from_loss(pair.theirs, plain)
    with pytest.raises(ValueError, match=r"has 'steps_to_next_obs'.*accept_differences=True"):
        loss(nets, targets, bridge.to_jax(pair.td.exclude("priority_weight")))
    with pytest.raises(ValueError, match=r"has 'priority_weight'.*'loss_qvalue' is.*bridge\.jit"):
        loss(nets, targets, bridge.to_jax(pair.td.exclude("steps_to_next_obs")))


def team_steps(*shape):
    def agents(**entries):
        return TensorDict(
            observation=torch.randn(*shape, AGENTS, OBS), **entries, batch_size=(*shape, AGENTS)
        )

    never = torch.zeros(*shape, AGENTS, 1, dtype=torch.bool)
    after = agents(reward=torch.ones(never.shape), done=never, terminated=never)
    return TensorDict(agents=agents(), next={"agents": after}, batch_size=shape)


def of_agents(*names):
    return {name: ("agents", name) for name in names}


def each_agent(outputs, write):
    return linear(OBS, outputs, ("agents", "observation"), ("agents", write))


def test_a_teams_advantages_run_along_time():
    baseline = each_agent(1, "value")
    nn.init.zeros_(baseline.module.weight), nn.init.zeros_(baseline.module.bias)
    actor = choosing(each_agent(N, "logits"), key=("agents", "action"))
    module = objectives.ClipPPOLoss(actor, baseline)
    module.set_keys(**of_agents("action", "value", "reward", "done", "terminated"))
    module.make_value_estimator(ValueEstimators.GAE, gamma=1.0, lmbda=1.0)
    rollout = team_steps(2, 6).refine_names(None, "time")
    with torch.no_grad():
        actor(rollout)
    module.set_keys(sample_log_prob=actor.log_prob_key)
    nets, targets, loss = bridge.from_loss(module, rollout)
    advantage = loss.with_advantage(nets, targets, bridge.to_jax(rollout))["advantage"]
    assert advantage[1, :, 2, 0].tolist() == [6, 5, 4, 3, 2, 1]


def test_the_time_axis_is_not_guessed():
    pair = build("reinforce", ["categorical"])
    module, rollout = pair.theirs, pair.td.exclude("advantage", "state_value").reshape(4, 3)
    nets, targets, loss = bridge.from_loss(module, rollout[0, 0])
    batch = bridge.to_jax(rollout)
    with pytest.raises(ValueError, match=r"not known which is time.*time_axis="):
        loss(nets, targets, batch)
    total = loss(nets, targets, loss.with_advantage(nets, targets, batch, time_axis=0))[0]
    theirs = module(rollout.refine_names("time", None))
    assert_close(total, theirs["loss_actor"] + theirs["loss_value"], 1e-5, "time first")
    with pytest.raises(ValueError, match="'time_axis' is 2"):
        loss.with_advantage(nets, targets, batch, time_axis=2)


def test_an_estimator_that_differs_is_refused_only_when_it_is_needed():
    pair = build("reinforce", ["categorical"])
    pair.theirs.make_value_estimator(ValueEstimators.GAE, auto_reset_env=True)
    nets, targets, loss = compare(pair)
    with pytest.raises(ValueError, match=r"'advantage' is .*auto_reset_env=True"):
        loss(nets, targets, bridge.to_jax(pair.td.exclude("advantage", "state_value")))


def test_a_teams_ddpg_has_its_action_under_another_key():
    keys = [("agents", "observation"), ("agents", "action")]
    q = TensorDictModule(
        modules.MLP(OBS + ACT, 1, num_cells=[]), keys, [("agents", "state_action_value")]
    )
    module = objectives.DDPGLoss(each_agent(ACT, "action"), q)
    module.set_keys(**of_agents("state_action_value", "reward", "done", "terminated"))
    pair = with_module("ddpg", lambda: module)
    pair.td = team_steps(B).set(keys[1], torch.randn(B, AGENTS, ACT))
    compare(pair)


def test_a_teams_dqn_takes_one_weight_and_one_mask_for_all_agents():
    names = of_agents("action", "action_value", "chosen_action_value")
    head = modules.QValueModule("categorical", names["action_value"], out_keys=[*names.values()])
    q = TensorDictSequential(each_agent(N, "action_value"), head)
    module = objectives.DQNLoss(q, action_space="categorical")
    module.set_keys(value=names.pop("chosen_action_value"), **names)
    module.set_keys(**of_agents("reward", "done", "terminated"))
    pair = with_module("dqn", lambda: module)
    pair.td = team_steps(AGENTS)  # As many samples as agents, so that a wrong axis would fit.
    pair.td[names["action"]] = torch.randint(N, (AGENTS, AGENTS))
    pair.td["priority_weight"] = torch.tensor([0.1, 1.0, 0.5])
    pair.td["collector", "mask"] = torch.tensor([True, True, False])
    compare(pair)


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        return x - self.mean


def test_weight_decay_reaches_no_buffer():
    actor = squashed_actor()
    shifted = [
        modules.ValueOperator(nn.Sequential(Normaliser(), nn.Linear(ACT, 1)), ["action"])
        for _ in range(2)
    ]
    for mean, each in enumerate(shifted, 1):
        each.module[0].mean += mean
    bounded = TensorDictSequential(linear(OBS, ACT), modules.TanhModule(["action"], low=-1, high=1))
    for module in (
        objectives.DDPGLoss(bounded, critic()),
        objectives.SACLoss(actor, shifted, fixed_alpha=True, alpha_init=0.5),
    ):
        td = twins.transitions(())
        nets, targets, loss = bridge.from_loss(module, td)
        buffers = {name: x.clone() for name, x in module.named_buffers()}
        decay = optax.adamw(0.5, weight_decay=1.0)
        grads = jax.grad(loss, has_aux=True)(nets, targets, bridge.to_jax(td), KEY)[0]
        nets = optax.apply_updates(nets, decay.update(grads, decay.init(nets), nets)[0])
        assert len(jax.tree.leaves(nets)) == len(
            [x for x in module.parameters() if x.requires_grad]
        )
        bridge.weights_to_torch(nets, into=module)
        torch.testing.assert_close(dict(module.named_buffers()), buffers, rtol=0, atol=0)
        observation = td["observation"].numpy()
        if isinstance(module, objectives.DDPGLoss):
            assert_close(nets.actor(observation), bounded(td)["action"], 1e-5, "the bounds")
            assert abs(nets.actor(1e3 * observation)).max() == pytest.approx(1)
        else:
            assert float(nets.log_alpha) == pytest.approx(np.log(0.5))
            assert nets.critic(observation, td["action"].numpy()).shape == (2, B)


def normalised_dqn():
    q = modules.QValueActor(nn.Sequential(Normaliser(), nn.Linear(4, 2)), spec=Categorical(2))
    return q[0].module[0], objectives.DQNLoss(q, action_space="categorical")


def test_a_buffer_that_torch_has_moved_stays_and_the_stale_loss_is_refused():
    (normaliser, module), step = normalised_dqn(), TensorDict(observation=torch.zeros(4))
    nets, targets, loss = bridge.from_loss(module, step)
    alone = bridge.from_module(module.value_network, step)
    normaliser.mean.fill_(5)
    bridge.weights_to_torch(nets, into=module, targets=targets)
    bridge.weights_to_torch(alone, into=module.value_network)
    assert normaliser.mean == 5
    with pytest.raises(ValueError, match=r"buffer '.*mean' has changed.*bridge\.jit"):
        loss(nets, targets, {})
    with pytest.raises(ValueError, match=r"buffer '.*mean' has changed"):
        bridge.weights_to_torch(nets, into=module)

    other, fresh = normalised_dqn()
    bridge.weights_to_torch(
        bridge.weights_to_jax(module.value_network, like=nets.q), into=fresh.value_network
    )
    assert other.mean == 5
    assert nets.q.weights["module.0.module.0.mean"][...] == 0


def test_an_agents_policy_keeps_the_buffers_in_its_file(tmp_path):
    def agent(mean):
        normaliser, module = normalised_dqn()
        normaliser.mean += mean
        nets = bridge.from_loss(module, TensorDict(observation=torch.zeros(4)))[0]
        return jrl.agents.DQN(networks=nets, warmup_steps=8, batch_size=4)

    env = jrl.envs.from_gymnasium("CartPole-v1", num_envs=1)
    run = jrl.train(agent(3.0), env, steps=10, directory=tmp_path, progress=False)
    leaves = jax.tree.leaves(jrl.training.load_policy(tmp_path, agent(0.0)))
    assert any(leaf.shape == () and leaf == 3 for leaf in leaves)
    jax.tree.map(np.testing.assert_array_equal, leaves, jax.tree.leaves(run.policy))


def test_a_later_change_of_an_option_is_refused_unless_it_is_passed():
    pair = build("ppo", ["categorical"])
    module, batch = pair.theirs, bridge.to_jax(pair.td)
    nets, targets, loss = bridge.from_loss(module, pair.td)
    saved = pickle.loads(pickle.dumps(loss))
    module(
        pair.td.exclude("advantage", "state_value")
    )  # What TorchRL sets up on first use is no change.
    before = loss(nets, targets, batch)[0]
    module.clip_epsilon.copy_(0.05)
    message = r"'clip_epsilon' is 0\.05.*bridge\.jit"
    with pytest.raises(ValueError, match=message):
        loss(nets, targets, batch)
    with pytest.raises(ValueError, match=message):
        bridge.weights_to_torch(nets, into=module)

    ours = loss(nets, targets, batch, clip_epsilon=0.05)[1]["loss_objective"]
    assert_close(ours, module(pair.td)["loss_objective"], 1e-5, "with the keyword")
    bridge.weights_to_torch(nets, into=module)
    assert saved(nets, targets, batch)[0] == before
    module.make_value_estimator(ValueEstimators.GAE, gamma=0.5)
    with pytest.raises(ValueError, match=r"'gamma' is 0\.5"):
        loss.with_advantage(nets, targets, batch)


def test_one_adam_moves_a_delayed_actor_and_one_for_each_role_serves_the_critic_alike():
    """The reason for the advice in the docstring of `losses.td3`."""
    pair, adam = build("td3"), optax.adam(0.1)
    nets, targets, batch = pair.nets(), pair.targets(), bridge.to_jax(pair.td)
    grads = jax.grad(pair.call, has_aux=True)(nets, targets, batch, KEY)[0]
    no_actor = grads.replace(actor=jax.tree.map(np.zeros_like, grads.actor))
    steps, moments = adam.update(grads, adam.init(nets))
    second = adam.update(no_actor, moments)[0]
    assert optax.tree.norm(second.actor) / optax.tree.norm(steps.actor) == pytest.approx(0.67, 0.01)

    critics_moments = adam.update(grads.critic, adam.init(nets.critic))[1]
    alone = adam.update(grads.critic, critics_moments)[0]
    jax.tree.map(np.testing.assert_array_equal, alone, second.critic)


class Penalised(objectives.DQNLoss):
    shift = 0.0

    def forward(self, td):
        cost = td.get(("next", "cost"), 0) + self.shift
        return super().forward(td.copy().set(("next", "reward"), td["next", "reward"] - 1.0 * cost))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_an_entry_that_only_a_subclass_reads_is_not_lost(dtype):
    example = TensorDict(observation=torch.zeros(B, OBS), batch_size=[B])
    with_cost = example.copy().set(("next", "cost"), torch.zeros(B, 1, dtype=dtype))
    refused(Penalised(q_network()), with_cost, "'loss' is")
    nets, targets, loss = bridge.from_loss(Penalised(q_network()), example)
    with pytest.raises(ValueError, match=r"has 'next\.cost' and the example did not"):
        loss(nets, targets, bridge.to_jax(with_cost))


def test_a_later_change_to_a_default_or_inside_a_network_is_refused():
    net = nn.Sequential(nn.Linear(OBS, N), nn.Dropout().eval(), nn.LeakyReLU())
    module = Penalised(modules.QValueActor(net, spec=Categorical(N)))
    example = TensorDict(observation=torch.zeros(B, OBS), batch_size=[B])
    nets, _, loss = bridge.from_loss(module, example)
    for owner, name, new in (
        (module, "shift", 1.0),
        (net[0].bias, "requires_grad", False),
        (net[1], "training", True),
        (net[2], "negative_slope", 0.5),
    ):
        old = getattr(owner, name)
        setattr(owner, name, new)
        with pytest.raises(ValueError, match=f"{name}' is {new}, but was {old}"):
            loss(nets, None, {})
        setattr(owner, name, old)
    bridge.weights_to_torch(nets, into=module)
