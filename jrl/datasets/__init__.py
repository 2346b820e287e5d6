"""Offline datasets: the field's formats, opened without the libraries that wrote them."""

from jrl.datasets._dataset import Dataset
from jrl.datasets._errors import DatasetError
from jrl.datasets._formats.batches import from_rollout
from jrl.datasets._formats.minari_writer import save_minari
from jrl.datasets._goals import Relabelled
from jrl.datasets._load import load
from jrl.datasets._samples import DeviceDataset
from jrl.datasets._scores import normalized_score
from jrl.datasets._windows import Windows

__all__ = [
    "Dataset",
    "DatasetError",
    "DeviceDataset",
    "Relabelled",
    "Windows",
    "from_rollout",
    "load",
    "normalized_score",
    "save_minari",
]
