"""What the command runs. Each job has a process of its own, and imports only what it needs.

The summary shows every row of a job named "check ...", and one line of ratios for each other job.
"""

from experiments.accelerator.processes import Job

_CHECKS, _SPEED = "experiments.accelerator.checks", "experiments.accelerator.speed"
_MAIN_LOSSES = ("cql", "sac", "iql", "ppo", "dqn")
# The others of TorchRL's benchmarks that jrl has. They leave out REDQ on a GPU.
_OTHER_LOSSES = ("td3", "ddpg", "a2c", "reinforce")

JOBS = (
    Job("check estimators", f"{_CHECKS}:estimators"),
    Job("check losses", f"{_CHECKS}:losses", (_MAIN_LOSSES,)),
    Job("check bridge", f"{_CHECKS}:bridge"),
    Job("check jit", f"{_CHECKS}:jit"),
    Job("check learning", f"{_CHECKS}:learning"),
    Job("time gae", f"{_SPEED}:estimators", ("gae",)),
    *(Job(f"time update {name}", f"{_SPEED}:update", (name,)) for name in _MAIN_LOSSES),
    *(Job(f"time jit {name}", f"{_SPEED}:jit", (name,)) for name in ("sac", "ppo", "dqn")),
    Job("time training", f"{_SPEED}:training"),
    Job("time methods", f"{_SPEED}:methods"),
    Job("time replay", f"{_SPEED}:replay"),
    Job("time returns", f"{_SPEED}:estimators", ("td0", "td1", "td_lambda")),
    *(Job(f"time loss {name}", f"{_SPEED}:loss", (name,)) for name in _MAIN_LOSSES + _OTHER_LOSSES),
)
