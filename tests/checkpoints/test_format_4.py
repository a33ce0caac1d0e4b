"""Files of format 4 still open with all their content. Never regenerate these fixtures."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import make_log

from sb3_rvs import BC, FlowMatching

DIRECTORY = Path(__file__).parents[1] / "fixtures/format-4"
FRAMES = np.random.default_rng(0).integers(256, size=(12, 36, 40, 3), dtype=np.uint8)
OBSERVATIONS = {"camera": FRAMES, "state": make_log()["observations"]}
RAW_OBSERVATIONS = OBSERVATIONS | {"camera": FRAMES.repeat(2, axis=1).repeat(2, axis=2)}


@pytest.mark.parametrize(("name", "algorithm"), [("flow_camera", FlowMatching), ("bc_camera", BC)])
def test_a_zip_acts_on_raw_frames_as_before_and_resumes_training(name, algorithm):
    model = algorithm.load(DIRECTORY / name)
    expected = json.loads((DIRECTORY / "actions.json").read_text())[name]
    np.testing.assert_allclose(model.predict(RAW_OBSERVATIONS, deterministic=True)[0], expected, atol=3e-4)
    model.set_dataset(make_log(observations=OBSERVATIONS, next_observations=None))
    model.learn(2, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {model.num_timesteps} == {22}
