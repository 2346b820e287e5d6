"""Whole updates with TorchRL's losses, target updates and estimators."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.objectives.value import GAE

import bridge
from experiments.benchmarks.loss_problems import ON_POLICY, TORCHRL, Problem, in_torchrl
from tests.bridge.updates.twins import compare

CPU = torch.device("cpu")


def train(jit, loss, batches, updater=None, optimiser=None):
    """All that the updates leave behind."""
    optimiser = optimiser or torch.optim.SGD(loss.parameters(), 0.01)

    @jit
    def update(batch):
        terms = loss(batch)
        optimiser.zero_grad()
        sum(x for name, x in terms.items() if name.startswith("loss")).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        optimiser.step()
        if updater:
            updater.step()
        return terms.detach()

    results = [(update(batch).to_dict(), batch.detach().to_dict()) for batch in batches]
    return results, [*loss.parameters(), *loss.buffers()]


def shuffled(batch, count=6):
    return [batch[torch.randperm(len(batch))] for _ in range(count)]


@pytest.mark.parametrize("name", TORCHRL)
def test_losses(name):
    def script(jit):
        loss, batch = in_torchrl(Problem(name, (8,), (4,)), CPU)
        has_targets = name not in (*ON_POLICY, "crossq")
        return train(
            jit, loss, shuffled(batch), has_targets and objectives.SoftUpdate(loss, tau=0.1)
        )

    compare(script)


def test_a_hard_update_counts_as_in_torch():
    def script(jit):
        loss, batch = in_torchrl(Problem("dqn", (8,), (4,)), CPU)
        updater = objectives.HardUpdate(loss, value_network_update_interval=4)
        return train(jit, loss, shuffled(batch, 18), updater), updater.counter

    compare(script, replays=12, programs=2)


def test_a_subclass_with_grouped_optimisers():
    class Penalised(objectives.DDPGLoss):
        def forward(self, batch):
            terms = super().forward(batch)
            return terms.set("loss_penalty", 0.1 * terms["loss_actor"] ** 2)

    def script(jit):
        loss, batch = in_torchrl(Problem("ddpg", (8,), (4,)), CPU)
        loss.__class__ = Penalised
        parts = loss.actor_network_params, loss.value_network_params
        adams = (
            torch.optim.Adam(x.values(True, True), lr)
            for x, lr in zip(parts, (0.01, 0.02), strict=True)
        )
        updater = objectives.SoftUpdate(loss, tau=0.1)
        return train(jit, loss, shuffled(batch), updater, objectives.group_optimizers(*adams))

    compare(script, programs=1)


def test_gail_with_its_gradient_penalty():
    def script(jit):
        net = modules.MLP(
            5, 1, num_cells=[4], activate_last_layer=True, activation_class=nn.Sigmoid
        )
        judge = TensorDictModule(net, ["observation", "action"], ["d_logits"])
        sizes = {"observation": 3, "action": 2, "collector_observation": 3, "collector_action": 2}
        batch = TensorDict({key: torch.randn(8, n) for key, n in sizes.items()}, 8)
        return train(jit, objectives.GAILLoss(judge, use_grad_penalty=True), shuffled(batch))

    compare(script)


def sequences(resets):
    shape = (3, 4)
    starts = torch.rand(*shape, 2) < resets
    after = {"observation": torch.randn(*shape, 3), "reward": torch.randn(*shape, 1)}
    after |= {"is_init": starts[..., 1:], "done": starts[..., 1:], "terminated": starts[..., 1:]}
    now = {"observation": torch.randn(*shape, 3), "action": torch.randint(2, shape)}
    return TensorDict({**now, "is_init": starts[..., :1], "next": after}, shape)


def recurrent_dqn(kind, **options):
    memory = kind(3, 4, in_key="observation", out_key="features", **options)
    head = TensorDictModule(nn.Linear(4, 2), ["features"], ["action_value"])
    q = TensorDictSequential(memory, head, modules.QValueModule(action_space="categorical"))
    return objectives.DQNLoss(q, action_space="categorical", delay_value=False)


@pytest.mark.parametrize("kind", [modules.LSTMModule, modules.GRUModule])
@pytest.mark.parametrize("resets", [0, 0.3])
def test_recurrent_modules(kind, resets):
    options = {"recurrent_backend": "scan", "recurrent_recompute": "full"} if resets else {}

    def script(jit):
        return train(jit, recurrent_dqn(kind, **options), [sequences(resets) for _ in range(6)])

    compare(script, programs=1)


@pytest.mark.parametrize("shared", [False, True])
def test_a_teams_network_and_a_weight_that_the_script_replaces(shared):
    def script(jit):
        net = modules.MultiAgentMLP(3, 2, 4, centralized=False, share_params=shared, num_cells=[4])
        q = modules.QValueActor(net, action_space="categorical")
        loss = objectives.DQNLoss(q, action_space="categorical", delay_value=False)
        adam = torch.optim.Adam(loss.parameters(), 0.01)

        @jit
        def update(batch):
            (total := loss(batch)["loss"]).backward()
            adam.step()
            adam.zero_grad()
            return total.item()

        totals = [update(sequences(0.3)[:, :4]) for _ in range(7)]
        key = next(iter(loss.value_network_params.keys(True, True)))
        with loss.value_network_params.unlock_():
            loss.value_network_params[key] = nn.Parameter(loss.value_network_params[key] + 1)
        return totals, [update(sequences(0.3)[:, :4]) for _ in range(4)]

    compare(script)


def test_a_flow_policy_that_integrates_by_scan():
    def script(jit):
        flow = modules.FlowMatchingPolicy(nn.Linear(6, 2), action_dim=2, num_steps=3)
        actor = modules.OneStepPolicy(nn.Linear(5, 2), action_dim=2)
        critic = modules.ValueOperator(modules.MLP(5, 1, num_cells=[4]), ["observation", "action"])
        batches = [sequences(0.3)[0] for _ in range(7)]
        batches = [x.set("action", torch.rand(len(x), 2)) for x in batches]
        return train(jit, objectives.FQLLoss(flow, actor, critic), batches)

    compare(script, programs=1)


def test_padding_by_episode_is_refused_with_the_way_out():
    torch.manual_seed(0)
    batches = [sequences(0.4) for _ in range(30)]
    with pytest.raises(ValueError, match="recurrent_backend='scan', recurrent_recompute='full'"):
        train(bridge.jit, recurrent_dqn(modules.GRUModule), batches)


@pytest.mark.parametrize("vectorized", [False, True])
def test_advantages_inside_the_function(vectorized):
    def script(jit):
        value = modules.ValueOperator(nn.Linear(3, 1), ["observation"])
        estimate = jit(GAE(gamma=0.9, lmbda=0.8, value_network=value, vectorized=vectorized))
        ends = sequences(0.3)["next"].select("done", "terminated")
        return [estimate(sequences(0).update({"next": ends})).to_dict() for _ in range(6)]

    compare(script)
