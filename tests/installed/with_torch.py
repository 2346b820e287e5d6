"""Run by `make installed`, outside the checkout: TorchRL's data goes through the bridge."""

from pathlib import Path

import torch
from torchrl.envs import GymEnv
from torchrl.objectives.value.functional import generalized_advantage_estimate

import bridge
import jrl

assert "site-packages" in Path(bridge.__file__).parts, f"{bridge.__file__} is not an installed copy"
for name in bridge.__all__:
    getattr(bridge, name)

torch.manual_seed(0)
env = GymEnv("CartPole-v1")
env.set_seed(0)
after = env.rollout(100, break_when_any_done=False)["next"]
reward, flags = after["reward"], (after["done"], after["terminated"])
values = torch.randn(2, 100, 1).unbind()
theirs, _ = generalized_advantage_estimate(0.99, 0.95, *values, reward, *flags)
arrays = bridge.to_jax((reward, *values, *flags))
ours, _ = jrl.estimators.gae(*arrays, gamma=0.99, lmbda=0.95, time_axis=-2)
torch.testing.assert_close(bridge.to_torch(ours), theirs, atol=1e-5, rtol=1e-5)

run = jrl.train(
    jrl.agents.PPO(), bridge.from_torchrl(GymEnv("CartPole-v1")), steps=256, progress=False
)
assert run.metrics["step"][-1] == 256
print("With the torch extra, GAE equals TorchRL's and PPO trains on its env.")
