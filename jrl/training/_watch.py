"""What a run does about values that are not finite: it stops, and names the first cause."""

import warnings
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jrl import collectors
from jrl._common.flat import Flat
from jrl.batch import Batch
from jrl.specs import Discrete
from jrl.training._plan import Plan
from jrl.training._policy import final_policy
from jrl.training._run import RunState


class Watch:
    """Tells faults from suspects, which are bad values that the run may never read.

    Networks of the user's own may be made for NaN in observations, and a loss may leave a
    dataset's column unused. A suspect gets a warning, and is named if anything fails later.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._suspects: dict[str, int] = {}

    def review(self, failures: dict[str, int], state: RunState, latest_rows: int) -> None:
        """Raise or warn, given each bad key's first step, which lies within the latest rows."""
        faults = {name: step for name, step in failures.items() if not self._is_suspect(name)}
        known = faults | self._suspects
        new = {name: step for name, step in sorted(failures.items()) if name not in known}
        self._suspects |= new
        if faults:
            step = min(faults.values())
            names = sorted(name for name, at in faults.items() if at == step)
            names = [name for name in names if not name.startswith("loss")] or names
            listed = ", ".join(f"'{name}'" for name in names)
            self.fail(f"{listed} became NaN or infinite at step {step:,}.")
        # Replay would keep such a row, and every checkpoint with it, until a sample finds it.
        if new and state.buffer is not None and self._gives_no_action(state, latest_rows):
            self.fail("The networks give no action for it.")
        for name, step in new.items():
            warnings.warn(f"'{name}' is NaN or infinite at step {step:,}", stacklevel=6)

    def fail(self, message: str) -> NoReturn:
        suspects = sorted(self._suspects.items(), key=lambda pair: pair[1])
        causes = [f"'{name}' is NaN or infinite at step {step:,}." for name, step in suspects]
        raise FloatingPointError(" ".join([*causes, message, "Checkpoints from before are kept."]))

    def _is_suspect(self, name: str) -> bool:
        agent, part = self._plan.agent, name.removeprefix("next.").partition(".")[0]
        if self._plan.env is None:
            return part in ("observation", "action", "reward")
        builder = type(agent).make_networks.__module__
        return part == "observation" and not (agent.networks is None and builder.startswith("jrl."))

    def _gives_no_action(self, state: RunState, latest_rows: int) -> bool:
        index = state.buffer.indices().reshape(-1)[-latest_rows:]
        policy = Flat.of(final_policy(self._plan, state))
        return bool(_fails_on_bad_rows(policy, state.buffer.read(index), self._plan.loop.specs))


@jax.jit
def _fails_on_bad_rows(policy: Flat, rows: Batch, specs: Flat) -> jax.Array:
    """Try the policy on the first bad observation among the rows, and on the first successor."""

    def fails(observation: Any, read: Any) -> jax.Array:
        leaves = [x.reshape(len(x), -1) for x in jax.tree.leaves(observation)]
        bad = read & ~jnp.concatenate([jnp.isfinite(x) for x in leaves], 1).all(1)
        first = jax.tree.map(lambda x: x[bad.argmax()][None], observation)
        action = collectors.act(policy, first, jax.random.key(0))["action"]
        # A choice is -1 for NaN.
        pairs = zip(jax.tree.leaves(specs.tree[1]), jax.tree.leaves(action), strict=True)
        void = [(x == -1 if isinstance(leaf, Discrete) else x != x).any() for leaf, x in pairs]
        return bad.any() & jnp.array(void).any()

    after = rows["next"]
    return fails(rows["observation"], True) | fails(after["observation"], ~after["terminated"])
