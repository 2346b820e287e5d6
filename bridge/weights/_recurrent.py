"""torch's GRUs and LSTMs as layers that pair with jrl's cells, whose gates have the same order."""

from typing import Any, NamedTuple

from torch import nn

from jrl.networks import GRUCell, LSTMCell

RECURRENT = nn.RNNBase | nn.RNNCellBase
_GATES = {3: "a GRU", 4: "an LSTM"}


class TorchCell(NamedTuple):
    """One layer of a recurrent module: the weights and biases of its input and its hidden state."""

    weight_ih: Any
    bias_ih: Any
    weight_hh: Any
    bias_hh: Any

    def parts(self, ours: GRUCell | LSTMCell, channels: int, names: str) -> list[Any]:
        """Each parameter with its partner, and the channels of a convolution that it reads."""
        gates = len(self.weight_hh) // self.weight_hh.shape[1]
        if gates != ours.gates:
            theirs = _GATES.get(gates, "a plain RNN")
            raise ValueError(f"{names} differ: they are {theirs} and {_GATES[ours.gates]}")
        return [
            (self.weight_ih, ours.input.kernel, channels),
            (self.bias_ih, ours.input.bias, 1),
            (self.weight_hh, ours.hidden.kernel, 1),
            (self.bias_hh, ours.hidden.bias, 1),
        ]


def torch_cells(module: Any, name: str) -> list[TorchCell]:
    """The layers of an `nn.GRU`, an `nn.LSTM` or a single cell, from the input on."""
    if getattr(module, "bidirectional", False) or getattr(module, "proj_size", 0):
        raise ValueError(
            f"'{name or type(module).__name__}' is bidirectional or has a projection, "
            "which jrl's cells do not"
        )
    stacked = isinstance(module, nn.RNNBase)
    suffixes = [f"_l{i}" for i in range(module.num_layers)] if stacked else [""]
    return [
        TorchCell(*(getattr(module, field + suffix, None) for field in TorchCell._fields))
        for suffix in suffixes
    ]
