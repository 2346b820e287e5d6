"""Teams: MAPPO beside TorchRL's on a host env, and collection on JaxMARL beside a plain scan.

    python -m experiments.benchmarks.teams

Worker processes import this file again, so torch is imported only where it is used.
"""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from mpe2.simple_spread_v4 import parallel_env

import jrl
from experiments.benchmarks.envs import drawing
from experiments.benchmarks.harness import Contender, Report, main, with_torch_threads

HOST_CASE = "MAPPO, 8 PettingZoo simple_spreads"


def training(report: Report, stack: contextlib.ExitStack) -> None:
    """One call is four rollouts with their updates. Each library also runs with two workers."""
    from experiments.peers.torchrl_mappo import TorchRLMAPPO

    agent, size, rounds = jrl.agents.MAPPO(), 8, 4
    steps, ours, theirs = rounds * size * agent.rollout_steps, [], []
    for workers in (0, 2):
        env = stack.enter_context(jrl.envs.from_pettingzoo(parallel_env, size, workers=workers))
        train = functools.partial(jrl.train, agent, env, steps=steps, progress=False)
        variant = f"{workers} workers"
        ours.append(Contender("jrl", lambda train=train: train().state.agent, variant))  # type: ignore[misc]
        peer = TorchRLMAPPO(agent, parallel_env, size, seed=0, workers=workers)
        stack.callback(peer.close)
        theirs += with_torch_threads("TorchRL", functools.partial(peer.train, rounds), variant)
    bare = Contender("bare env", functools.partial(step_bare, parallel_env(), steps))
    report.compare(HOST_CASE, [*ours, *theirs, bare], work=(steps, "steps"))


def step_bare(env: Any, steps: int) -> None:
    """The limit on one core: the env's own steps and resets, with no policy and no records."""
    env.reset(seed=0)
    for step in range(steps):
        env.step(dict.fromkeys(env.agents, step % 5))
        if not env.agents:
            env.reset()


def collection(report: Report, size: int) -> None:
    """One shared 64×64 actor with agent IDs. The scan records as much as jrl does."""
    import jaxmarl

    raw, steps, key = jaxmarl.make("MPE_simple_spread_v3"), 128, jax.random.key(0)
    env, agent, names = jrl.envs.from_jaxmarl(raw, size), jrl.agents.MAPPO(), raw.agents
    state = agent.init(key, env.observation_spec, env.action_spec)
    layers = [(x.kernel[...], x.bias[...]) for x in state.nets.actor.heads[0].mlp.layers]

    def one_copy(key: jax.Array, state: Any, action: jax.Array) -> Any:
        step_key, reset_key = jax.random.split(key)
        actions = dict(zip(names, action, strict=True))
        final, state, reward, done, _ = raw.step_env(step_key, state, actions)
        select = functools.partial(jnp.where, done["__all__"])
        seen, state = jax.tree.map(select, raw.reset(reset_key), (final, state))
        return seen, state, {"observation": final, "reward": reward, "done": done}

    @jax.jit
    def by_hand(layers: Any, carry: Any) -> Any:
        def step(carry: Any, _: None) -> Any:
            seen, state, key = carry
            key, act_key, step_key = jax.random.split(key, 3)
            ids = jnp.tile(jnp.eye(len(names)), (size, 1, 1))
            x = jnp.concatenate([jnp.stack([seen[name] for name in names], 1), ids], -1)
            for w, b in layers[:-1]:
                x = jnp.tanh(x @ w + b)
            log_probs = jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])
            action = jax.random.categorical(act_key, log_probs)
            chosen = jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]
            after, state, next_ = jax.vmap(one_copy)(
                jax.random.split(step_key, size), state, action
            )
            return (after, state, key), (seen, action, chosen, next_)

        return jax.lax.scan(step, carry, length=steps)

    first = *jax.jit(jax.vmap(raw.reset))(jax.random.split(key, size)), key
    ours = jrl.collectors.Collector(env, agent.policy(state, explore=True), key, steps)
    contenders = [
        Contender("jrl", drawing(ours), on_device=True),
        Contender("hand-written scan", lambda: by_hand(layers, first), on_device=True),
    ]
    report.compare(f"JaxMARL ×{size}", contenders, work=(size * steps, "steps"), seconds=0.15)


def run(report: Report) -> None:
    for size in (16, 1024):
        if report.wants(f"JaxMARL ×{size}"):
            collection(report, size)
    if report.wants(HOST_CASE):
        with contextlib.ExitStack() as stack:
            training(report, stack)


if __name__ == "__main__":
    main(run)
