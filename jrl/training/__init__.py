"""Running agents: training loops, evaluation, checkpoints and saved policies."""

from jrl.training._evaluate import evaluate
from jrl.training._fit import fit
from jrl.training._loops import RunState
from jrl.training._policy_file import load_policy
from jrl.training._train import Run, train

__all__ = ["Run", "RunState", "evaluate", "fit", "load_policy", "train"]
