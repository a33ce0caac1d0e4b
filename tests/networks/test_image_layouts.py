"""CnnPolicy builds a CNN or raises."""

import io

import numpy as np
import pytest
import torch as th
from helpers import make_log

from sb3_rvs import BC, IQL, AtomsOfBehavior, RvSG, load_dataset

POLICY_KWARGS = {"net_arch": [8], "features_extractor_kwargs": {"features_dim": 8}}


def make_frames(shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(256, size=(6, *shape)).astype(dtype)


def make_model(policy, frames, algorithm=BC, **policy_kwargs):
    log = make_log((6,), terminated=True, observations=frames, next_observations=None)
    return algorithm(policy, None, log, batch_size=2, seed=0, policy_kwargs=POLICY_KWARGS | policy_kwargs)


def get_input_channels(model):
    return [m.in_channels for m in model.policy.modules() if isinstance(m, th.nn.Conv2d) and m.stride == (4, 4)]


@pytest.mark.parametrize(
    ("algorithm", "shape", "dtype", "expected"),
    [
        (BC, (36, 40), np.uint8, [1]),
        (BC, (36, 40), np.float32, [1]),
        (BC, (4, 36, 40), np.uint8, [4]),
        (IQL, (3, 36, 40), np.float32, [3]),
        (RvSG, (36, 40, 3), np.float64, [3, 3]),
        (AtomsOfBehavior, (2, 36, 40, 3), np.uint8, [6]),
        (BC, (2, 3, 36, 40), np.uint8, [6]),
    ],
)
def test_cnn_policy_builds_a_cnn(algorithm, shape, dtype, expected):
    frames, file = make_frames(shape, dtype), io.BytesIO()
    model = make_model("CnnPolicy", frames, algorithm).learn(1, log_interval=None)
    model.save(file)
    loaded = algorithm.load(file)
    assert get_input_channels(loaded) == expected and loaded.lr_schedule(1) == 1e-3
    np.testing.assert_array_equal(*(m.predict(frames[0], deterministic=True)[0] for m in (model, loaded)))


@pytest.mark.parametrize("encoder", ["spatial_softmax", "nature"])
def test_result_is_independent_of_pixel_scale_and_channel_axis(encoder):
    frames = make_frames((2, 36, 40, 3), np.float32)
    inputs = frames, np.moveaxis(frames, -1, -3) / 255
    actions = [make_model("CnnPolicy", x, image_encoder=encoder).predict(x, deterministic=True)[0] for x in inputs]
    np.testing.assert_allclose(*actions, atol=1e-6)


@pytest.mark.parametrize("shape", [(5,), (20, 20, 3), (3, 64, 20), (40, 40, 40)])
def test_cnn_policy_without_usable_image_raises(shape):
    with pytest.raises(ValueError, match=r"at least 36x36.*MlpPolicy"):
        make_model("CnnPolicy", make_frames(shape, np.float32))


def test_error_names_omitted_cameras():
    dataset = load_dataset(make_log())
    dataset.metadata["omitted_cameras"] = ["observation.images.wrist"]
    with pytest.raises(ValueError, match=r"observation\.images\.wrist.* not read"):
        BC("CnnPolicy", None, dataset)


def test_other_policy_names_flatten_ambiguous_arrays():
    frames = {"gray": make_frames((36, 40)), "matrix": make_frames((40, 40), np.float32)}
    assert get_input_channels(make_model("MultiInputPolicy", frames)) == [1]
    assert get_input_channels(make_model("MlpPolicy", frames["gray"])) == []
