"""Train atoms of behavior on PushT, and save a plot of the atoms, a GIF of a rollout, the model and its ONNX export.

The script requires the pusht, plot, progress and onnx extras, and Diffusion Policy's demonstrations.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from sb3_rvs import AtomsOfBehavior, PushTFeatures, load_dataset, success_rate
from sb3_rvs.data.pusht import aligned, mirrored

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", help="the path of pusht_cchi_v7_replay.zarr")
parser.add_argument("--updates", type=int, default=15_000)
parser.add_argument("--episodes", type=int, default=50)
parser.add_argument("--out", type=Path, default=Path("runs/pusht"))
arguments = parser.parse_args()

env = gym.make("gym_pusht:gym_pusht/PushT-v0", visualization_width=256, visualization_height=256)
data = load_dataset(arguments.dataset, env).map(aligned)
model = AtomsOfBehavior(
    "MlpPolicy",
    env,
    dataset=data.join(data.map(mirrored)),
    history=2,
    relative_to=[0, 1],  # Actions are target positions of the pusher. These columns hold its current position.
    origin_noise=2,
    stall_tolerance=0.25,
    policy_kwargs={"features_extractor_class": PushTFeatures},
    seed=0,
).learn(arguments.updates, progress_bar=True)
model.save(arguments.out / "atoms.zip")
model.export(arguments.out / "atoms.onnx")
print(f"Success in {arguments.episodes} episodes: {success_rate(model, env, arguments.episodes, seed=0):.0%}")

# Roll out one episode. The recurrent state holds the remaining actions of the chunk and the observation history.
observation, state, done, frames, predictions = env.reset(seed=0)[0], None, False, [], []
while not done:
    frames.append(env.render())
    predictions.append(model.predict_atoms(observation, state))
    action, state = model.predict(observation, state, deterministic=True)
    observation, _, terminated, truncated, _ = env.step(action)
    done = terminated or truncated
first_frame, *other_frames = map(Image.fromarray, [*frames, env.render()])
first_frame.save(arguments.out / "rollout.gif", save_all=True, append_images=other_frames, duration=100, loop=0)

figure = Figure((12, 3.3), layout="constrained")
for axes, step in zip(figure.subplots(1, 4), np.linspace(0, 0.6 * len(frames), 4, dtype=int), strict=True):
    chunks, confidences = predictions[step]
    axes.imshow(frames[step], extent=(0, 512, 512, 0))
    for chunk, confidence in zip(chunks, confidences, strict=True):
        color = "crimson" if confidence == confidences.max() else "darkorange"
        axes.plot(*chunk.T, color=color, linewidth=0.6 + 4 * confidence)
    axes.set(title=f"Step {step}: confidence {confidences.max():.0%}", xticks=[], yticks=[])
figure.savefig(arguments.out / "atoms.png", dpi=90)
print(f"Wrote atoms.png, rollout.gif, atoms.zip and atoms.onnx to {arguments.out}")
