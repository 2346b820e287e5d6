"""Writes the samples in `tests/datasets/lerobot/` with LeRobot's own writer.

LeRobot pins other versions than jrl, so run this in an environment of its own: with lerobot 0.3.3
for version 2 of the format, with 0.4.4 for version 3, and with 0.7.1 and `--depth` for the sample
with depth cameras and H.265.

    HF_HUB_OFFLINE=1 python tests/datasets/write_lerobot.py tests/datasets/lerobot
"""

import shutil
import sys
from pathlib import Path

import numpy as np

LENGTHS = (4, 9, 3)
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (2,), "names": None},
    "observation.gripper": {"dtype": "float32", "shape": (1,), "names": None},
    "observation.images.top": {"dtype": "video", "shape": (64, 64, 3), "names": list("hwc")},
    "observation.images.wrist": {"dtype": "image", "shape": (8, 12, 3), "names": list("hwc")},
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
}


def frame(row, is_last=False):
    """The features of the dataset's row with this number. Each picture has a colour of its own."""
    colour = np.array([10 + 15 * row, 240 - 15 * row, 60], np.uint8)
    return {
        "observation.state": np.array([row, -row], "f"),
        "observation.gripper": np.array([row / 16], "f"),
        "observation.images.top": np.tile(colour, (64, 64, 1)),
        "observation.images.wrist": np.tile(colour[::-1], (8, 12, 1)),
        "action": np.array([row / 16, -0.5], "f"),
        "next.reward": np.array([row], "f"),
        "next.done": np.array([is_last]),
    }


def main(folder):
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    root, row = folder / CODEBASE_VERSION[:2], 0
    dataset = LeRobotDataset.create("sample", 10, FEATURES, root=root, video_backend="pyav")
    for number, length in enumerate(LENGTHS):
        for step in range(length):
            if root.name == "v2":
                dataset.add_frame(frame(row, step == length - 1), task="push")
            else:
                dataset.add_frame(frame(row, step == length - 1) | {"task": "push"})
            row += 1
        dataset.save_episode()
        if root.name == "v3" and number == 1:  # A second recording begins new files.
            dataset.finalize()
            dataset = LeRobotDataset("sample", root=root, video_backend="pyav")
    if root.name == "v3":
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)  # The writer's scratch files.


def depth(row):
    """Millimetres, which differ between the rows and between an image's halves."""
    return np.repeat(np.uint16([500 + 5 * row, 3000]), 32 * 64).reshape(64, 64, 1)


def with_depth(folder):
    from lerobot.configs import RGBEncoderConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    camera = {"shape": (64, 64, 1), "names": list("hwc")}
    features = {key: FEATURES[key] for key in ("observation.images.top", "action")}
    for name, kind in {"video": "video", "mm": "image", "m": "image"}.items():
        features[f"observation.depth.{name}"] = camera | {
            "dtype": kind,
            "info": {"is_depth_map": True},
        }
    root, rows = folder / "depth", iter(range(sum(LENGTHS)))
    encoder = RGBEncoderConfig(vcodec="hevc", g=2)
    dataset = LeRobotDataset.create(
        "sample", 30, features, root=root, video_backend="pyav", rgb_encoder=encoder
    )
    for length in LENGTHS:
        for _, row in zip(range(length), rows, strict=False):
            depths = {"video": depth(row), "mm": depth(row), "m": np.float32(depth(row) / 1000)}
            seen = frame(row) | {f"observation.depth.{key}": x for key, x in depths.items()}
            dataset.add_frame({key: seen[key] for key in features} | {"task": "push"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


if __name__ == "__main__":
    (with_depth if "--depth" in sys.argv else main)(Path(sys.argv[1]))
