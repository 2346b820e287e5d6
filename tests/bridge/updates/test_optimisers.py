"""Optimisers, clipping, schedulers and checkpoints."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

from tests.bridge.updates.twins import compare

OPTIMISERS = {
    "Adam": (optim.Adam, {"weight_decay": 0.1}),
    "AMSGrad": (optim.Adam, {"amsgrad": True, "maximize": True}),
    "AdamW": (optim.AdamW, {"weight_decay": 0.5}),
    "SGD": (optim.SGD, {}),
    "Nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "RMSprop": (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "RAdam": (optim.RAdam, {}),
}
FORMS = [
    (name, form)
    for name, (kind, _) in OPTIMISERS.items()
    for form in ("plain", "foreach", "fused")
    if form != "fused" or kind not in (optim.RMSprop, optim.RAdam)
]


def learner(make_optimiser, after=lambda net: None):
    net = nn.Linear(3, 2)
    optimiser = make_optimiser(net.parameters())

    def update(x):
        optimiser.zero_grad()
        (loss := net(x).square().mean()).backward()
        after(net)
        optimiser.step()
        return loss.detach()

    return net, optimiser, update


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_optimisers_with_a_changing_rate(name, form):
    kind, options = OPTIMISERS[name]
    options = options | ({} if form == "plain" else {form: True})

    def script(jit):
        net, optimiser, update = learner(lambda weights: kind(weights, lr=0.01, **options))
        update = jit(update)
        for step in range(12):
            optimiser.param_groups[0]["lr"] = 0.01 * (1 + step % 5)
            update(torch.randn(4, 3))
        return net.state_dict(), net.weight.grad, optimiser.state_dict()

    # RAdam changes its formula after five steps.
    compare(script, replays=8, programs=2 if name == "RAdam" else 1)


@pytest.mark.parametrize("foreach", [True, False])
def test_clipping(foreach):
    def clip(net):
        nn.utils.clip_grad_norm_(net.parameters(), 0.5, error_if_nonfinite=True, foreach=foreach)
        nn.utils.clip_grad_value_(net.parameters(), 0.2, foreach=foreach)

    def script(jit):
        net, _, update = learner(lambda weights: optim.SGD(weights, 0.1), clip)
        update = jit(update)
        return [update(size * torch.randn(4, 3)) for size in [5, 0.01] * 4], net.state_dict()

    compare(script, programs=1)


SCHEDULERS = {
    "step": lambda o: schedulers.StepLR(o, 3, 0.5),
    "milestones": lambda o: schedulers.MultiStepLR(o, [5, 9]),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 10),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda n: min(1, float(n + 1) / math.sqrt(50))),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=20),
    "sequence": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1), schedulers.ExponentialLR(o, 0.8)], [7]
    ),
}


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name, is_inside):
    def script(jit):
        net, optimiser, learn = learner(lambda weights: optim.Adam(weights, 0.05))
        scheduler, results = SCHEDULERS[name](optimiser), []

        @jit
        def update(x):
            for half in x.chunk(2):
                learn(half)
                if is_inside:
                    scheduler.step()
            return optimiser.param_groups[0]["lr"]

        for _ in range(9):
            results.append((update(torch.randn(4, 3)), scheduler.get_last_lr()))
            if not is_inside:
                scheduler.step()
        return results, net.state_dict(), scheduler.last_epoch

    compare(script, replays=5, programs=1)


def test_a_rate_that_is_a_tensor():
    def script(jit):
        net, optimiser, learn = learner(lambda weights: optim.Adam(weights, torch.tensor(0.1)))

        @jit
        def update(x, count):
            optimiser.param_groups[0]["lr"] = 0.1 * (1 - count / 20)
            return learn(x), count + 1

        count = torch.zeros((), dtype=torch.int64)
        for _ in range(8):
            _, count = update(torch.randn(4, 3), count)
        return net.state_dict(), optimiser.state_dict(), count

    compare(script, programs=1)


def test_weights_in_bfloat16():
    def script(jit):
        net = nn.Linear(3, 2, dtype=torch.bfloat16)
        adam = optim.Adam(net.parameters(), 0.05)

        @jit
        def update(x):
            net(x).square().mean().backward()
            adam.step()
            adam.zero_grad()

        for _ in range(6):
            update(torch.randn(4, 3, dtype=torch.bfloat16))
        return net.state_dict()

    compare(script, programs=1, tolerance=2**-5)  # Four units of bfloat16's last place.


def test_checkpoints_load_between_calls():
    def script(jit):
        net, optimiser, update = learner(lambda weights: optim.Adam(weights, 0.05))
        update, losses = jit(update), []
        for step in range(16):
            if step == 4:
                saved = copy.deepcopy((net.state_dict(), optimiser.state_dict()))
            if step in (8, 12):
                net.load_state_dict(saved[0])
                optimiser.load_state_dict(copy.deepcopy(saved[1]))
            losses.append(update(torch.randn(4, 3)))
        return losses, net.state_dict(), optimiser.state_dict()

    compare(script, replays=10, programs=1)
