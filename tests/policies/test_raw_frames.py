"""A policy that learned from resized frames acts on the camera's own."""

import io

import numpy as np
import onnxruntime
import pytest
import torch as th
from helpers import make_log

from sb3_rvs import AtomsOfBehavior, RvSG, load_dataset
from sb3_rvs.data.storage.frames import resize_frame
from sb3_rvs.policies.raw_frames import resize_in_graph

STATES = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)
RAW = np.random.default_rng(0).integers(256, size=(6, 20, 30, 3), dtype=np.uint8).repeat(5, axis=1).repeat(5, axis=2)
RESIZED = np.stack([resize_frame(frame, (40, 48)) for frame in RAW])


@pytest.fixture(scope="module")
def model():
    observations = {"wrist": RESIZED, "state": STATES}
    data = load_dataset(make_log((6,), terminated=True, observations=observations, next_observations=None))
    data.metadata["camera_sizes"] = {"wrist": [100, 150]}
    settings = {"history": 2, "batch_size": 4, "n_atoms": 1, "policy_kwargs": {"net_arch": [8]}}
    AtomsOfBehavior("MultiInputPolicy", None, data, seed=0, **settings).learn(2).save(file := io.BytesIO())
    return AtomsOfBehavior.load(file)


def predict_action(model, frames, states=STATES):
    return model.predict({"wrist": frames, "state": states}, deterministic=True)[0]


def test_predict_takes_raw_frames(model):
    expected = predict_action(model, RESIZED)
    np.testing.assert_array_equal(predict_action(model, RAW), expected)
    np.testing.assert_allclose(predict_action(model, RAW[0], STATES[0]), expected[0], atol=1e-5)


@pytest.mark.parametrize(("frames", "message"), [(RAW[:, :90], "shape"), (RAW / 255, "must be uint8")])
def test_frames_of_another_size_or_scale_raise(model, frames, message):
    with pytest.raises(ValueError, match=message):
        predict_action(model, frames)


def test_a_channels_first_dataset_takes_raw_goals_and_exports_for_raw_frames(tmp_path, cached_onnx_registry):
    frames = np.moveaxis(RESIZED, -1, 1)
    data = load_dataset(make_log((6,), terminated=True, observations=frames, next_observations=None))
    data.metadata["camera_sizes"] = {"": [100, 150]}
    model = RvSG("CnnPolicy", None, data, goal=RAW[3], policy_kwargs={"net_arch": [8]})
    np.testing.assert_array_equal(model.goal, frames[3])
    assert onnxruntime.InferenceSession(model.export(tmp_path / "policy")).get_inputs()[0].shape[1:] == [100, 150, 3]


def test_onnx_takes_raw_frames(model, tmp_path, cached_onnx_registry):
    session = onnxruntime.InferenceSession(model.export(tmp_path / "policy"))
    windows = {"wrist": np.stack([RAW, RAW], axis=1), "state": np.stack([STATES, STATES], axis=1)}
    resized = resize_in_graph(th.from_numpy(RAW), (40, 48)).numpy()
    assert np.abs(resized.astype(int) - RESIZED).max() <= 1
    np.testing.assert_allclose(session.run(["action"], windows)[0], predict_action(model, resized), atol=1e-3)
