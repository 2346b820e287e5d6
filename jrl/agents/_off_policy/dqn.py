"""Deep Q-learning, and Rainbow."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import Partial

from jrl import losses
from jrl._common.counts import check_count
from jrl._common.pytrees import pytree
from jrl._common.ranges import FRACTION, NON_NEGATIVE
from jrl.agents import policies
from jrl.agents._base.off_policy import OffPolicyAgent
from jrl.agents._base.settings import static, traced
from jrl.agents._base.state import AgentState, select_roles
from jrl.batch import Batch, Scalar
from jrl.collectors import Policy
from jrl.losses import Distance, Loss, Nets
from jrl.networks import CategoricalQ, Networks, make_q
from jrl.replay import FrameStack, Prioritized, Sampler
from jrl.specs import Spec

_ATARI = {"hidden": (), "frames": FrameStack(4), "batch_size": 32, "anneal": False}
_AS_IN_THE_PAPER = {"n_quantiles": None, "epsilon": 0.0, "exploration_fraction": 0.0}


@pytree
@dataclasses.dataclass(frozen=True)
class _MeanOfQuantiles:
    nets: Nets

    def q(self, observation: Any) -> jax.Array:
        return self.nets.q(observation).mean(-2)


def annealed_epsilon(agent: Any, progress: Scalar) -> jax.Array:
    """The probability of a random action, which falls from 1 over the `exploration_fraction`."""
    left = jnp.maximum(1 - progress / jnp.maximum(agent.exploration_fraction, 1e-9), 0)
    return agent.epsilon + (1 - agent.epsilon) * left


class DQN(OffPolicyAgent):
    """Trains `jrl.losses.dqn`, or `distributional_dqn` or `quantile_dqn` as its settings say.

    Attributes:
        n_step: None means 3 in an env and 1 on a dataset.
        double_dqn: Whether the online network chooses the next action.
        dueling: Whether Q is a state value plus advantages.
        noisy: Whether the MLP's layers are noisy, which explores without `epsilon`.
        support: `(least return, greatest return, number of atoms)`, to learn distributions.
            `jrl.train` raises once most targets lie outside it.
        n_quantiles: Or how many quantiles of the return to learn.
        loss_function: The distance, where there is neither.
        target_period: Copy the targets once in so many updates, instead of moving them by `tau`.
        epsilon: The final probability of a random action.
        exploration_fraction: The part of the run over which that probability falls from 1.
    """

    hidden: tuple[int, ...] = (128, 128)
    learning_rate: Scalar | optax.Schedule = 1e-3
    max_grad_norm: Scalar | None = 10.0
    scale_small_rewards: bool = True
    anneal: bool = True
    batch_size: int = 64
    tau: Scalar = 0.01
    n_step: int | None = static(None, least=1)  # type: ignore[assignment]
    rollout_steps: int = 4
    updates_per_step: float = 0.25
    double_dqn: bool = static(True)
    dueling: bool = static(False, needs="make_networks")
    noisy: bool = static(False, needs="make_networks")
    support: tuple[float, float, int] | None = static(None)
    n_quantiles: int | None = static(None, least=1)
    loss_function: Distance = static("l2")
    target_period: int | None = traced(None, (1, math.inf, "[)"))
    epsilon: Scalar = traced(0.05, FRACTION, needs="env")
    exploration_fraction: Scalar = traced(0.2, NON_NEGATIVE, needs="env")

    PRESETS = {
        "classic_control": {
            "hidden": (64, 64),
            "n_step": 10,
            "gamma": 0.995,
            "dueling": True,
            "epsilon": 0.1,
        },
        "atari": {
            **_ATARI,
            "learning_rate": 1e-4,
            "n_step": 1,
            "warmup_steps": 50_000,
            "loss_function": "smooth_l1",
            "target_period": 2_500,
            "epsilon": 0.01,
            "exploration_fraction": 0.1,
        },
    }

    def for_run(self, online: bool) -> Self:
        return self if self.n_step is not None else self.replace(n_step=3 if online else 1)

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        options = self.mlp_options(rngs)
        options["n_atoms"] = None if self.support is None else self.support[2]
        options |= {"n_quantiles": self._quantiles(), "dueling": self.dueling, "noisy": self.noisy}
        return Networks(q=make_q(observation_spec, action_spec, **options))

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        given = (state.nets, state.targets, batch)
        if (atoms := self._atoms()) is not None:
            return losses.distributional_dqn(
                *given, support=atoms, gamma=self.gamma, double_dqn=self.double_dqn
            )
        if isinstance(getattr(state.nets, "q", None), CategoricalQ):
            raise ValueError("a CategoricalQ needs a 'support', such as (-10.0, 10.0, 51)")
        if self.n_quantiles is not None:
            return losses.quantile_dqn(*given, gamma=self.gamma, double_dqn=self.double_dqn)
        return losses.dqn(
            *given,
            gamma=self.gamma,
            double_dqn=self.double_dqn,
            loss_function=self.loss_function,
            priority="l1",
        )

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        epsilon = annealed_epsilon(self, progress) if explore else None
        nets = select_roles(state.nets, "q")
        nets = nets if self._quantiles() is None else _MeanOfQuantiles(nets)
        return Partial(policies.greedy, nets, self._atoms(), epsilon)

    def update_targets(self, state: AgentState) -> Nets:
        if self.target_period is None:
            return super().update_targets(state)
        nets, targets = state.nets, state.targets
        return losses.periodic_update(nets, targets, state.updates, period=self.target_period)

    def check_settings(self) -> None:
        super().check_settings()
        if self.support is None:
            return
        if len(self.support) != 3 or not -math.inf < self.support[0] < self.support[1] < math.inf:
            raise ValueError(f"'support' is {self.support}; expected (least, greatest, atoms)")
        check_count(self.support[2], "support[2]", 2)
        if self.n_quantiles not in (None, type(self).n_quantiles):
            raise ValueError("'n_quantiles' would be ignored, unless 'support' is set to None")

    def unfit_settings(self, metrics: Mapping[str, float]) -> dict[str, str]:
        if not (share := metrics.get("outside_support", 0)) > 0.5:
            return {}
        return {
            "support": f"{self.support} cuts off {share:.0%} of the targets. Widen it to span the "
            "task's discounted returns, or learn quantiles: support=None, n_quantiles=32."
        }

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if self.n_quantiles is not None:
            ignored["loss_function"] = "with 'n_quantiles' the loss is a quantile regression"
        if self.support is not None:
            ignored["loss_function"] = "with a 'support' the loss is a cross-entropy"
        if self.support is not None and self.scale_small_rewards:
            ignored["scale_small_rewards"] = "'support' is in the rewards' own unit"
        if self.target_period is not None:
            ignored["tau"] = "'target_period' is given"
        return ignored

    def _scales_rewards(self) -> bool:
        return self.support is None and super()._scales_rewards()

    def _quantiles(self) -> int | None:
        return self.n_quantiles if self.support is None else None

    def _atoms(self) -> jax.Array | None:
        return None if self.support is None else jnp.linspace(*self.support)


class Rainbow(DQN):
    """DQN with six extensions (Hessel et al., 2018), each of which is one of its settings.

    They are `double_dqn`, `dueling`, `noisy`, `n_step`, a prioritised `sampler`, and a
    distribution of returns. Two defaults differ from the paper, whose rewards are clipped to ±1. It
    learns `n_quantiles`, which fit returns of any size, unless it is given a `support`. And it
    explores by `epsilon` too, since noisy layers alone can settle on the first action that pays.
    """

    learns_from = ("replay",)

    sampler: Sampler | None = Prioritized(alpha=0.5, beta=0.4)
    dueling: bool = True
    noisy: bool = True
    n_step: int | None = 3
    n_quantiles: int | None = 32

    PRESETS = {
        "classic_control": {
            **_AS_IN_THE_PAPER,
            "hidden": (64, 64),
            "n_step": 10,
            "support": (0.0, 100.0, 21),
        },
        "atari": {
            **_ATARI,
            **_AS_IN_THE_PAPER,
            "support": (-10.0, 10.0, 51),
            "learning_rate": 6.25e-5,
            "warmup_steps": 20_000,
            "target_period": 2_000,
        },
    }
