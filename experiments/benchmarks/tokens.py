"""GRPO's loss and its gradient for the logits, beside TorchRL's: time and peak memory."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.objectives.llm import GRPOLoss

import jrl
from experiments.benchmarks import torch_peers
from experiments.benchmarks.harness import Contender, Report, main
from jrl.distributions import Categorical

SEQUENCES, LENGTH, VOCABULARY = 8, 512, 32_000
KL_COEFF = 0.04


class GivenLogits(torch.nn.Module):
    """Stands for a language model in TorchRL's token losses, with the logits as its weights."""

    def __init__(self, logits: torch.Tensor) -> None:
        super().__init__()
        self.logits = torch.nn.Parameter(logits)

    def get_dist(self, data: TensorDict, **_: Any) -> LLMMaskedCategorical:
        return LLMMaskedCategorical(self.logits, data["mask"])


def as_tensordict(batch: dict[str, np.ndarray]) -> TensorDict:
    """jrl's batch of tokens under TorchRL's keys."""
    entries = {
        ("tokens", "full"): batch["action"],
        ("log_probs", "full"): batch["action_log_prob"],
        ("next", "ref_log_probs", "full"): batch["ref_log_prob"],
        "advantage": batch["advantage"].reshape(len(batch["action"]), -1, 1),
        "mask": batch["mask"],
    }
    return TensorDict({key: torch.tensor(x) for key, x in entries.items()}, len(batch["action"]))


def problem() -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Logits, and answers of uneven lengths after a prompt of 32 tokens."""
    rng, shape = np.random.default_rng(0), (SEQUENCES, LENGTH)
    tokens, position = rng.integers(VOCABULARY, size=shape), np.arange(LENGTH)
    old, reference = rng.normal(-np.log(VOCABULARY), 1, (2, *shape)).astype(np.float32)
    return rng.standard_normal((*shape, VOCABULARY), np.float32), {
        "observation": tokens,
        "action": tokens,
        "action_log_prob": old,
        "ref_log_prob": reference,
        "advantage": rng.standard_normal(SEQUENCES, np.float32),
        "mask": (position >= 32) & (position < rng.integers(LENGTH // 2, LENGTH, (SEQUENCES, 1))),
    }


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def jrl_gradient(logits: jax.Array, batch: Any, entropy_coeff: float | None) -> Any:
    nets = jrl.Networks(actor=jax.tree_util.Partial(lambda x, _: Categorical(x), logits))
    return jrl.losses.grpo(nets, batch, kl_to_ref_coeff=KL_COEFF, entropy_coeff=entropy_coeff)


def torchrl_gradient(loss: Any, data: TensorDict) -> Any:
    terms = loss(data)
    total = terms.loss_objective + terms.loss_kl_to_ref
    total = total if terms.loss_entropy is None else total + terms.loss_entropy
    return torch.autograd.grad(total, loss.actor_network.logits)


def peak_megabytes(call: Callable[[], Any]) -> float:
    """The most that a call adds to this process's resident memory, its result included."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # Linux then resets the peak to the present size.
    before = peak()
    jax.block_until_ready(call())
    return (peak() - before) / 1e6


def compare(report: Report, case: str, dtype: str, entropy_coeff: float | None) -> None:
    logits, batch = problem()
    given = jnp.asarray(logits, dtype), jax.device_put(batch), entropy_coeff
    contenders = [Contender("jrl", functools.partial(jrl_gradient, *given), on_device=True)]

    device = torch_peers.device()
    actor = GivenLogits(torch.from_numpy(logits).to(device, getattr(torch, dtype)))
    loss = GRPOLoss(actor, kl_to_ref_coeff=KL_COEFF, entropy_bonus=entropy_coeff is not None)
    for library, form in {"TorchRL eager": loss, "TorchRL compiled": torch.compile(loss)}.items():
        call = functools.partial(torchrl_gradient, form, as_tensordict(batch).to(device))
        contenders += torch_peers.eager(library, call)[-1:]  # Arrays this large favour all threads.

    report.compare(case, contenders, work=(SEQUENCES * LENGTH, "tokens"))
    if jax.default_backend() == "cpu":
        for x in contenders:
            report.record(case, x.library, peak_megabytes(x.call), "MB")


def run(report: Report) -> None:
    for dtype, entropy_coeff in (("float32", None), ("bfloat16", None), ("float32", 0.01)):
        case = f"grpo [{SEQUENCES}, {LENGTH}, {VOCABULARY}], {dtype}"
        if report.wants(case := case + (" with entropy" if entropy_coeff else "")):
            compare(report, case, dtype, entropy_coeff)


if __name__ == "__main__":
    main(run, rounds=7)
