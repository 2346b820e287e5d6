"""The drop-in estimator modules against the TorchRL classes that they replace."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.objectives import value as torchrl_value

import bridge

NAMES = ["GAE", "TDLambdaEstimator"]
B, T = 3, 8


def rollout(dtype=torch.float32):
    torch.manual_seed(0)
    done = torch.rand(B, T, 1) < 0.3
    terminated = done & (torch.rand(B, T, 1) < 0.5)

    def state():
        return {"observation": torch.randn(B, T, 2), "state_value": torch.randn(B, T, 1)}

    after = {"reward": torch.randn(B, T, 1), "done": done, "terminated": terminated}
    after |= state() | {"truncated": done & ~terminated}
    data = TensorDict(state() | {"next": after}, [B, T], names=[None, "time"])
    return data.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)


def critic():
    torch.manual_seed(1)
    return TensorDictModule(torch.nn.Linear(2, 1), ["observation"], ["state_value"])


def both(name, **options):
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": None} | options
    theirs = getattr(torchrl_value, name)(**options, vectorized=False)
    return getattr(bridge, name)(**options), theirs


def assert_equal_results(ours, theirs):
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, expected in theirs.items(True, True):
        torch.testing.assert_close(ours[key], expected, equal_nan=key == ("next", "observation"))
        assert ours[key].requires_grad == expected.requires_grad


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lmbda": 0.0},
        {"gamma": 1, "lmbda": 1},
        {"value_network": critic()},
        {"value_network": critic(), "differentiable": True},
        {"value_network": critic(), "shifted": True},
        {"value_network": critic(), "num_chunks": 2},
        {"time_dim": 0},
    ],
)
def test_options_of_both(name, options):
    ours, theirs = both(name, **options)
    assert_equal_results(ours(rollout()), theirs(rollout()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GAE", {"average_gae": True}),
        ("GAE", {"auto_reset_env": True}),
        ("GAE", {"gamma": torch.linspace(0.5, 1, T).view(T, 1)}),
        ("TDLambdaEstimator", {"average_rewards": True}),
    ],
)
def test_options_of_one(name, options):
    ours, theirs = both(name, **options)
    data = rollout()[0] if "gamma" in options else rollout()
    assert_equal_results(ours(data.clone()), theirs(data.clone()))


def with_missing_final_observation():
    data = rollout()
    data["next", "observation"][:, -1] = torch.nan
    return data


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("network", [None, critic()])
@pytest.mark.parametrize(
    "data",
    [
        rollout()[0],
        rollout().transpose(0, 1),
        rollout().exclude(("next", "terminated")),
        rollout().set("steps_to_next_obs", torch.arange(B * T).view(B, T, 1) % 3 + 1),
        with_missing_final_observation(),
    ],
    ids=["one env", "time first", "no terminated", "n-step", "nan"],
)
def test_layouts(name, network, data):
    ours, theirs = both(name, value_network=network)
    assert_equal_results(ours(data.clone()), theirs(data.clone()))


@pytest.mark.parametrize("name", NAMES)
def test_float64_and_half_precision_keep_their_dtype(name):
    ours, theirs = both(name, gamma=0.5, lmbda=0.5)
    exact = theirs(rollout(torch.float64))["advantage"]
    torch.testing.assert_close(ours(rollout(torch.float64))["advantage"], exact, atol=1e-12, rtol=0)
    assert ours(rollout(torch.bfloat16))["advantage"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name):
    grads = []
    for module in both(name, differentiable=True):
        data = rollout()
        keys = ["state_value", ("next", "state_value"), ("next", "reward")]
        inputs = [data[key].requires_grad_() for key in keys]
        module(data)
        loss = (data["advantage"] * data["value_target"]).sum()
        grads.append(torch.autograd.grad(loss, inputs))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("name", NAMES)
def test_renamed_keys_value_estimate_and_copies(name):
    ours, theirs = both(name, value_network=critic())
    for module in (ours, theirs):
        module.set_keys(advantage="a", reward="r")
    data = rollout().rename_key_(("next", "reward"), ("next", "r"))
    assert_equal_results(copy.deepcopy(ours)(data.clone()), theirs(data.clone()))
    torch.testing.assert_close(ours.value_estimate(data), theirs.value_estimate(data))
    assert isinstance(ours, type(theirs))
    assert ours.state_dict().keys() == theirs.state_dict().keys()


def test_tensors_by_keyword_and_skip_existing():
    ours, theirs = both("GAE", value_network=critic(), skip_existing=True)
    data = rollout()[0]
    tensors = {f"next_{key}": data["next", key] for key in ("reward", "done", "terminated")}
    tensors |= {"observation": data["observation"], "next_observation": data["next", "observation"]}
    torch.testing.assert_close(ours(**tensors), theirs(**tensors))
    data.update({"advantage": torch.zeros(T, 1), "value_target": torch.zeros(T, 1)})
    assert_equal_results(ours(data.clone()), theirs(data.clone()))


@pytest.mark.parametrize("name", NAMES)
def test_only_our_classes_run_jrls_kernels(name):
    """NaN after a termination spoils TorchRL's whole row, and not jrl's."""
    data = rollout()
    data["next", "state_value"][data["next", "terminated"]] = torch.nan
    ours, theirs = both(name)
    assert ours(data.clone())["advantage"].isfinite().all()
    assert ours.value_estimate(data.clone()).isfinite().all()
    assert theirs(data.clone())["advantage"].isnan().any()


def test_under_torch_compile():
    ours, theirs = both("GAE")
    assert_equal_results(torch.compile(ours, backend="eager")(rollout()), theirs(rollout()))
