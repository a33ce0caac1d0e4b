"""Train atoms of behavior on a LeRobot dataset with video, and export the policy to ONNX.

The script requires the video, progress and onnx extras.
"""

import argparse
from pathlib import Path

import onnxruntime

from sb3_rvs import AtomsOfBehavior, load_dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", help="the directory that contains meta/info.json")
parser.add_argument("--image-size", nargs=2, type=int, default=(96, 96), metavar=("HEIGHT", "WIDTH"))
parser.add_argument("--keys", nargs="+", help="the cameras and other observations to read (all)")
parser.add_argument("--episodes", nargs="+", type=int, help="the episodes to read (all)")
parser.add_argument("--cache", help="a directory that keeps the resized frames for later runs")
parser.add_argument("--updates", type=int, default=20_000)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--out", type=Path, default=Path("runs/lerobot"))
arguments = parser.parse_args()

data = load_dataset(
    arguments.dataset,
    image_size=arguments.image_size,
    observation_keys=arguments.keys,
    episodes=arguments.episodes,
    cache=arguments.cache,
)
model = AtomsOfBehavior("MultiInputPolicy", None, dataset=data, batch_size=arguments.batch_size, seed=0)
model.learn(arguments.updates, progress_bar=True).save(arguments.out / "model.zip")
path = model.export(arguments.out / "policy.onnx")

# The robot needs only ONNX Runtime and this file.
session = onnxruntime.InferenceSession(path)
print(f"Saved {path}")
for kind, values in (("Input", session.get_inputs()), ("Output", session.get_outputs())):
    for value in values:
        print(f"{kind} {value.name}: {value.type} {value.shape}")
