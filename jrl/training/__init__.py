"""Running agents: training loops, evaluation, checkpoints and saved policies."""

from jrl.training._evaluate import Episodes, evaluate
from jrl.training._fit import fit
from jrl.training._policy import agent_policy
from jrl.training._reports import Evaluation
from jrl.training._state import Run, RunState
from jrl.training._store.policy_file import load_policy
from jrl.training._store.settings import load_settings
from jrl.training._train import STOP, train

__all__ = [
    "STOP",
    "Episodes",
    "Evaluation",
    "Run",
    "RunState",
    "agent_policy",
    "evaluate",
    "fit",
    "load_policy",
    "load_settings",
    "train",
]
