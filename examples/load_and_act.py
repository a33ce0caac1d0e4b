"""Load a model and predict an action without a dataset or environment. train_with_callbacks.py saves the model."""

import argparse

from sb3_rvs import RvS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("zip", nargs="?", default="runs/pendulum/rvs.zip")

model = RvS.load(parser.parse_args().zip)
observation = model.observation_space.sample()  # Replace this with a real observation.
action, _ = model.predict(observation, deterministic=True)
print(f"Conditioned on {model.conditioning}s, the action for {observation} is {action}")
