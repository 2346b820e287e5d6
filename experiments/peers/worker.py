"""The process that holds one learner. It answers each line of JSON with one."""

import importlib
import json
import sys

from experiments.peers.job import Job, score

_LEARNERS = {
    "jrl": "with_jrl:Jrl",
    "TorchRL": "with_torchrl:TorchRL",
    "SB3": "with_sb3:SB3",
    "SBX": "with_sb3:SBX",
    "d3rlpy": "with_d3rlpy:D3rlpy",
    "rejax": "with_rejax:Rejax",
}


def serve(library: str, job: Job) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # Some libraries print.
    module, name = _LEARNERS[library].split(":")
    learner = getattr(importlib.import_module(f"experiments.peers.{module}"), name)(job)
    commands = {
        "ready": lambda: None,
        "train": learner.train,
        "score": getattr(learner, "score", lambda episodes: score(learner, job.env, episodes)),
        "curve": getattr(learner, "curve", list),
    }
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps(commands[command](*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Job(**json.loads(sys.argv[2])))
