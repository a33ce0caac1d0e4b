"""The two real LeRobot datasets that have AV1 video. To save time, only one episode of each is decoded."""

import numpy as np
import onnxruntime
import pytest

from sb3_rvs import BC, load_dataset
from sb3_rvs.data.storage.video import Video

STATE, EXTERNAL, HIGH = "observation.state", "observation.images.external", "observation.images.cam_high"


def test_row_and_frame_counts(real_data):
    so101, unitree = (
        load_dataset(real_data / "lerobot" / x, observation_keys=STATE) for x in ("so101_sim", "unitree_g1")
    )
    assert (len(so101), so101.n_transitions) == (80, 8083) and unitree.episode_lengths.tolist() == [221, 277, 267]
    paths = sorted((real_data / "lerobot").glob("*/videos/**/*.mp4"))
    for path, count in zip(paths, [so101.episode_lengths[71:].sum(), *unitree.episode_lengths], strict=True):
        video = Video(path)
        assert next(video.iter_frames(video.find_frames(np.array([count - 1]) / 30, 1e-4))).shape == (480, 640, 3)
        with pytest.raises(ValueError, match="truncated"):
            video.find_frames(np.array([count]) / 30, 1e-4)


def test_error_names_the_episodes_and_the_camera_that_are_present(real_data):
    remedy = rf"episodes=\[\*range\(71, 80\)\] and observation_keys=\['{STATE}', 'observation.velocity', '{EXTERNAL}'\]"
    with pytest.raises(ValueError, match=f"In episode 0, camera '{EXTERNAL}': .*does not exist.*{remedy}"):
        load_dataset(real_data / "lerobot/so101_sim", image_size=(96, 96))


@pytest.mark.parametrize(
    ("name", "camera", "episode", "length"), [("so101_sim", EXTERNAL, 78, 94), ("unitree_g1", HIGH, 29, 221)]
)
def test_train_and_export(real_data, tmp_path, cached_onnx_registry, name, camera, episode, length):
    data = load_dataset(
        real_data / "lerobot" / name, observation_keys=[STATE, camera], image_size=(36, 48), episodes=[episode]
    )
    assert data.observations[camera].shape == (length + 1, 36, 48, 3)
    assert data.metadata["camera_sizes"] == {camera: [480, 640]}
    model = BC("MultiInputPolicy", None, data, batch_size=4, policy_kwargs={"net_arch": [8]}, device="cpu").learn(3)
    session = onnxruntime.InferenceSession(model.export(tmp_path / "policy.onnx"))
    (shape,) = (value.shape for value in session.get_inputs() if value.name == camera)
    frames = np.resize(data.observations[camera], (2, *shape[1:]))
    observations = {STATE: data.observations[STATE][:2], camera: frames}
    expected, _ = model.predict(observations, deterministic=True)
    np.testing.assert_allclose(session.run(None, observations)[0], expected, rtol=1e-3, atol=1e-3)
