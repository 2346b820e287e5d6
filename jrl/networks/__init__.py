"""Flax NNX building blocks for the roles that the losses call.

Each takes any leading batch axes. Actors, critics and Q heads are an MLP behind an optional
encoder. Their first argument, `inputs`, is either the size of a vector observation, or an encoder:
a module with `out_features`, such as `Encoder`, `NatureCNN` or `MLP`. Further keywords go to the
MLP. None holds a function, so two networks of the same sizes share their compiled programs.
"""

from jrl.networks._actors import (
    CategoricalActor,
    DeterministicActor,
    GaussianActor,
    TanhGaussianActor,
)
from jrl.networks._critics import CategoricalQ, Critic, DuelingQ, Ensemble, Q, Value
from jrl.networks._encoders import Encoder, NatureCNN
from jrl.networks._mlp import MLP
from jrl.networks._roles import Networks

__all__ = [
    "MLP",
    "CategoricalActor",
    "CategoricalQ",
    "Critic",
    "DeterministicActor",
    "DuelingQ",
    "Encoder",
    "Ensemble",
    "GaussianActor",
    "NatureCNN",
    "Networks",
    "Q",
    "TanhGaussianActor",
    "Value",
]
