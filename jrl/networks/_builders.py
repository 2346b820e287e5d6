"""Networks for any spec. An observation that is not a vector of floats gets an `Encoder`."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, Unpack

from flax import nnx

from jrl._common.counts import check_count
from jrl._common.ranges import check_choice
from jrl.batch import CRITIC_ONLY
from jrl.networks._actors import (
    BoundedGaussianActor,
    CategoricalActor,
    DeterministicActor,
    GaussianActor,
    TanhGaussianActor,
)
from jrl.networks._compute_dtype import set_compute_dtype
from jrl.networks._critics import (
    CategoricalQ,
    Critic,
    DuelingQ,
    Ensemble,
    Q,
    QuantileCritic,
    QuantileQ,
    SharedMemory,
    Value,
)
from jrl.networks._encoders import Encoder, Select
from jrl.networks._joint import JointActor
from jrl.networks._mlp import Features, MLPOptions
from jrl.networks._recurrent import Cell, Recurrent
from jrl.specs import Box, Discrete, Spec

ActorKind: TypeAlias = Literal["squashed", "gaussian", "bounded", "deterministic"]

_CHOICE = "one Discrete action"
_VECTOR = "a Box action that is a vector of floats"


def make_actor(
    observation_spec: Spec,
    action_spec: Spec,
    *,
    kind: ActorKind = "squashed",
    memory: int | None = None,
    cell: Cell = "gru",
    name: str = "actor",
    **options: Unpack[MLPOptions],
) -> (
    CategoricalActor
    | TanhGaussianActor
    | GaussianActor
    | BoundedGaussianActor
    | JointActor
    | DeterministicActor
):
    """Build an `actor`.

    | `kind` | a vector of floats | one `Discrete` | any other action |
    |---|---|---|---|
    | `"squashed"`, as in SAC | `TanhGaussianActor` | `CategoricalActor` | refused |
    | `"gaussian"`, as in PPO | `GaussianActor` | `CategoricalActor` | `JointActor` |
    | `"bounded"`, as in IQL | `BoundedGaussianActor` | `CategoricalActor` | refused |
    | `"deterministic"`, as in TD3 | `DeterministicActor` | refused | refused |

    Args:
        observation_spec: Any spec. The actor does not read an entry `critic_only` of a dict.
        action_spec: See the table. Every kind but the Gaussian needs finite bounds.
        kind: See the table.
        memory: The size of a `Recurrent` between the encoder and the MLP, or None for no memory.
        cell: Its kind of cell.
        name: Its key in `carry`.
        **options: `rngs`, and `MLP`'s other keywords, such as `hidden` and `activation`.

    Examples:
        >>> from flax import nnx
        >>> observation_spec = {"arm": Box((2, 3)), "gear": Discrete(4)}
        >>> actor = make_actor(observation_spec, Box((2,), low=-1, high=1), rngs=nnx.Rngs(0))
        >>> type(actor).__name__
        'TanhGaussianActor'
    """
    check_choice(kind, "kind", ActorKind)
    inputs = _inputs(observation_spec, options, memory, cell, name, acts=True)
    if kind != "deterministic" and _is_choice(action_spec):
        return CategoricalActor(inputs, action_spec.n, **options)
    if kind == "gaussian":
        if is_vector(action_spec):
            return GaussianActor(inputs, action_spec.shape[0], **options)
        return JointActor(inputs, action_spec, **options)
    if not is_vector(action_spec):
        needed = _VECTOR if kind == "deterministic" else f"{_CHOICE}, or {_VECTOR}"
        raise ValueError(f"a {kind} actor needs {needed}; got {action_spec}")
    heads: dict[str, Any] = {"squashed": TanhGaussianActor, "bounded": BoundedGaussianActor}
    head = heads.get(kind, DeterministicActor)
    return head(inputs, action_spec.shape[0], low=action_spec.low, high=action_spec.high, **options)


def make_critics(
    observation_spec: Spec,
    action_spec: Spec,
    *,
    count: int = 2,
    n_quantiles: int | None = None,
    memory: int | None = None,
    cell: Cell = "gru",
    name: str = "critic",
    **options: Unpack[MLPOptions],
) -> Ensemble | SharedMemory:
    """Build a `critic`: an ensemble of `count` `Critic`s, or of `Q`s for one `Discrete` action.

    Each member has an encoder of its own, but with `memory` they share that and the encoder. With
    `n_quantiles` they are `QuantileCritic`s or `QuantileQ`s. The options are those of `make_actor`.
    """
    if memory is not None or cell != "gru":
        shared: Any = _inputs(observation_spec, options, memory, cell, name)
        features = Box((shared.out_features,))
        net = make_critics(features, action_spec, count=count, n_quantiles=n_quantiles, **options)
        return SharedMemory(shared, net)
    heads: tuple[Any, Any]
    if _is_choice(action_spec):
        heads, size = (Q, QuantileQ), action_spec.n
    elif is_vector(action_spec):
        heads, size = (Critic, QuantileCritic), action_spec.shape[0]
    else:
        raise ValueError(f"a critic needs {_CHOICE}, or {_VECTOR}; got {action_spec}")
    head = heads[0] if n_quantiles is None else functools.partial(heads[1], n_quantiles=n_quantiles)
    inputs = (encoder_for(observation_spec, options) for _ in range(check_count(count, "count")))
    return Ensemble([head(own, size, **options) for own in inputs])


def make_q(
    observation_spec: Spec,
    action_spec: Spec,
    *,
    dueling: bool = False,
    n_atoms: int | None = None,
    n_quantiles: int | None = None,
    memory: int | None = None,
    cell: Cell = "gru",
    name: str = "q",
    **options: Unpack[MLPOptions],
) -> Q | DuelingQ | CategoricalQ | QuantileQ:
    """Build a `q` for one `Discrete` action: `Q`, `DuelingQ`, or with `n_atoms` `CategoricalQ`.

    With `n_quantiles` it is a `QuantileQ`. The options are those of `make_actor`, and like an actor
    it does not read `critic_only`.
    """
    if not _is_choice(action_spec):
        raise ValueError(f"a Q network needs {_CHOICE}; got {action_spec}")
    inputs = _inputs(observation_spec, options, memory, cell, name, acts=True)
    if n_quantiles is not None:
        if n_atoms is not None:
            raise ValueError("'n_atoms' and 'n_quantiles' are both set; choose one")
        return QuantileQ(inputs, action_spec.n, n_quantiles=n_quantiles, dueling=dueling, **options)
    if n_atoms is not None:
        return CategoricalQ(inputs, action_spec.n, n_atoms=n_atoms, dueling=dueling, **options)
    return (DuelingQ if dueling else Q)(inputs, action_spec.n, **options)


def make_value(
    observation_spec: Spec,
    *,
    memory: int | None = None,
    cell: Cell = "gru",
    name: str = "value",
    **options: Unpack[MLPOptions],
) -> Value:
    """Build a `value`. The options are those of `make_actor`."""
    return Value(_inputs(observation_spec, options, memory, cell, name), **options)


def make_encoder(
    observation_spec: Spec,
    *,
    memory: int | None = None,
    cell: Cell = "gru",
    name: str = "encoder",
    rngs: nnx.Rngs,
) -> Features:
    """Build the `inputs` of a head: an `Encoder`, and with `memory` a `Recurrent` on top of it."""
    inputs = _inputs(observation_spec, {"rngs": rngs}, memory, cell, name)
    return Encoder(observation_spec, rngs=rngs) if isinstance(inputs, int) else inputs


def _inputs(
    spec: Spec, options: MLPOptions, memory: int | None, cell: Cell, name: str, acts: bool = False
) -> int | Features:
    return with_memory(encoder_for(spec, options, acts), options, memory, cell, name)


def with_memory(
    inputs: int | Features, options: MLPOptions, memory: int | None, cell: Cell, name: str
) -> int | Features:
    """A head's `inputs`, followed by a `Recurrent` of the size `memory` unless that is None."""
    if memory is None:
        if cell != "gru":
            raise ValueError("'cell' would be ignored, since 'memory' is None")
        return inputs
    size = check_count(memory, "memory")
    recurrent = Recurrent(inputs, size, name=name, cell=cell, rngs=options["rngs"])
    set_compute_dtype(recurrent.cells, options.get("compute_dtype", "float32"))
    return recurrent


def encoder_for(spec: Spec, options: MLPOptions, acts: bool = False) -> int | Features:
    """A head's `inputs`. One that `acts` is not shown what is only for the critic."""
    if acts and isinstance(spec, Mapping) and CRITIC_ONLY in spec:
        shown = {key: part for key, part in spec.items() if key != CRITIC_ONLY}
        return Select(sorted(shown), encoder_for(shown, options))
    if "rngs" not in options:
        raise TypeError("'rngs' is missing; pass rngs=nnx.Rngs(seed)")
    if is_vector(spec):
        return spec.shape[0]
    return Encoder(
        spec,
        layer_norm=options.get("layer_norm", False),
        compute_dtype=options.get("compute_dtype", "float32"),
        rngs=options["rngs"],
    )


def is_vector(spec: Spec) -> bool:
    """Whether it is one vector of floats."""
    return isinstance(spec, Box) and len(spec.shape) == 1 and spec.dtype.kind == "f"


def _is_choice(spec: Spec) -> bool:
    return isinstance(spec, Discrete) and not spec.shape
