"""rejax, which compiles a whole run on a gymnax env."""

import types

import jax
import rejax
from flax import linen
from rejax.evaluate import evaluate
from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

from experiments.peers.job import Job


class GridQ(DiscreteQNetwork):
    """The CNN that jrl builds for MinAtar."""

    @linen.compact
    def __call__(self, grids: jax.Array) -> jax.Array:
        x = linen.relu(linen.Conv(16, (3, 3))(grids)).reshape(len(grids), -1)
        return linen.Dense(self.action_dim)(linen.relu(linen.Dense(128)(x)))


class Rejax:
    def __init__(self, job: Job) -> None:
        s = types.SimpleNamespace(**job.settings)
        if job.algorithm == "PPO":
            options = {
                "agent_kwargs": {"activation": s.activation, "hidden_layer_sizes": s.hidden},
                "num_steps": s.rollout_steps,
                "num_epochs": s.epochs,
                "num_minibatches": s.minibatches,
                "ent_coef": s.entropy_coeff,
                "max_grad_norm": s.max_grad_norm,
            }
        elif job.algorithm == "DQN":
            options = {
                "buffer_size": s.buffer_size,
                "fill_buffer": s.warmup_steps,
                "batch_size": s.batch_size,
                "polyak": 1 - s.tau,
                "eps_end": s.epsilon,
                "exploration_fraction": s.exploration_fraction,
            }
        else:
            options = {
                "agent_kwargs": {"activation": s.activation},
                "hidden_layer_sizes": s.hidden,
                "buffer_size": job.steps,
                "fill_buffer": s.warmup_steps,
                "batch_size": s.batch_size,
                "polyak": 1 - s.tau,
            }
        algorithm = getattr(rejax, job.algorithm).create(
            env=job.env,
            num_envs=job.num_envs,
            total_timesteps=job.steps,
            eval_freq=job.steps,
            skip_initial_evaluation=True,
            learning_rate=s.learning_rate,
            **options,
        )
        if job.env.endswith("MinAtar"):
            cnn = EpsilonGreedyPolicy(GridQ)((), linen.relu, algorithm.agent.action_dim)
            algorithm = algorithm.replace(agent=cnn)
        self.algorithm = algorithm
        self.run = jax.jit(algorithm.replace(eval_callback=lambda *_: None).train)
        self.key = jax.random.PRNGKey(job.seed)

    def train(self) -> None:
        self.state, _ = jax.block_until_ready(self.run(self.key))

    def score(self, episodes: int) -> float:
        """In gymnax, since Gymnasium need not have the env."""
        act, env = self.algorithm.make_act(self.state), self.algorithm.env
        _, returns = evaluate(act, self.key, env, self.algorithm.env_params, episodes)
        return float(returns.mean())
