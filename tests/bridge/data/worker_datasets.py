"""What DataLoader workers import. It is kept apart from the tests, which import JAX."""

import os
import sys

import torch


class Reporting(torch.utils.data.Dataset):
    """Rows that also tell about the process that read them."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        process = {
            "id": os.getpid(),
            "imported_jax": "jax" in sys.modules,
            "confined": os.environ.get("JAX_PLATFORMS") == "cpu"
            and os.environ.get("CUDA_VISIBLE_DEVICES") == "",
        }
        return {"x": torch.full((2,), float(index)), "process": process}
