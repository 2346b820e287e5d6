"""A copy of a TorchRL loss to run and to change, so that the user's own is never touched."""

import contextlib
import copy
from typing import Any

from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from bridge.modules._buffers import all_modules, held_tensors


def replica_of(loss: Any) -> Any:
    """A deep copy whose tensors share memory with each other as the original's do."""
    # `deepcopy` alone would part a shared trunk from the detached view that a critic holds.
    storages: dict[Any, Any] = {}
    tensors = [x for _, _, x in held_tensors(loss) if not nn.parameter.is_lazy(x)]
    memo: dict[int, Any] = {id(tensor): _copied(tensor, storages) for tensor in tensors}
    for part in all_modules(loss):
        if isinstance(part, TensorDictParams):  # It would clone its tensors, whatever `memo` says.
            copies = part._param_td.apply(lambda x: memo.get(id(x), x), filter_empty=False)
            memo[id(part)] = TensorDictParams(copies, no_convert="skip")
    if "_cache" in vars(loss):  # It holds views of the original's weights.
        memo[id(loss._cache)] = {}
    try:
        replica = copy.deepcopy(loss, dict(memo))
    except Exception:
        replica = copy.deepcopy(loss, memo | _not_copyable(loss, memo))
    with contextlib.suppress(NotImplementedError):
        replica._make_vmap()  # Its mapped functions would go on calling the original's networks.
    return replica


def _copied(tensor: Tensor, storages: dict[Any, Any]) -> Tensor:
    storage = tensor.untyped_storage()
    if (place := (tensor.device, storage.data_ptr())) not in storages:
        storages[place] = storage.clone()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    new = tensor.detach().new_empty(0).set_(storages[place], *layout)
    return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new


def _not_copyable(loss: nn.Module, memo: dict[int, Any]) -> dict[int, Any]:
    """Attributes such as a logger with an open file, which the replica has to share."""
    parts, found = all_modules(loss), {}
    for value in (value for part in parts for value in vars(part).values()):
        try:
            copy.deepcopy(value, memo | {id(part): part for part in parts})
        except Exception:
            found[id(value)] = value
    return found
