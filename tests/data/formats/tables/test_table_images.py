"""A column of image paths becomes an image entry, for the dataset, for predict and for the ONNX graph."""

import io
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import make_small_model
from PIL import Image

from sb3_rvs import BC, load_dataset

ROWS = np.arange(6)
TABLE = pd.DataFrame(
    {
        "episode": ROWS // 3,
        "step": ROWS % 3,
        "Camera": [f"frames/{row}.png" for row in ROWS],
        "obs_speed": ROWS * 1.0,
        "season": ["winter", "summer"] * 3,
        "action": ROWS / 10,
    }
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The pixels of the frame of row ``i`` are ``10 * i``."""
    (root := tmp_path_factory.mktemp("images")).joinpath("frames").mkdir()
    for row in range(8):
        Image.new("RGB", (60, 48), (10 * row,) * 3).save(root / f"frames/{row}.png")
    return root


def load_table(root, table=TABLE, **options):
    table.to_csv(root / "log.csv", index=False)
    return load_dataset(root / "log.csv", **options)


def get_frame_numbers(data, key="camera"):
    return (data.observations[key][:, 0, 0, 0] // 10).tolist()


def test_images_follow_their_rows(root):
    table = TABLE.iloc[[2, 1, 4, 0, 3, 5]].assign(Camera=lambda x: x["Camera"].str.replace("/", "\\"))
    data = load_table(root, table, image_size=(40, 36), columns={"time": "step"})
    assert data.observation_space["camera"] == spaces.Box(0, 255, (40, 36, 3), np.uint8)
    assert get_frame_numbers(data) == data.observations["numbers"].ravel().tolist() == [0, 1, 2, 2, 3, 4, 5, 5]
    assert data.metadata["camera_sizes"] == {"camera": [48, 60]}


@pytest.mark.parametrize("options", [{"image_size": (8, 8)}, {"observation_keys": "camera"}])
def test_next_images_are_the_final_observations(root, options):
    numbers = np.array([0, 1, 2, 4, 5, 6])
    paths = {name: [f"frames/{x}.png" for x in numbers + i] for i, name in enumerate(["Camera", "next camera"])}
    table = TABLE.assign(**paths, obs_speed=numbers, next_obs_speed=numbers + 1).drop(columns=["episode", "step"])
    data = load_table(root, table, **options)
    assert data.episode_lengths.tolist() == [3, 3] and get_frame_numbers(data) == list(range(8))


def test_dict_of_columns_names_the_image_entry(root):
    data = load_table(root, columns={"observations": {"pixels": "camera", "state": "obs_*"}})
    assert data.observation_space.keys() == {"pixels", "state"} and "camera_sizes" not in data.metadata
    assert get_frame_numbers(data.with_spaces(data.observation_space, data.action_space), "pixels")[:3] == [0, 1, 2]


def test_paths_are_relative_to_each_file_of_a_directory(tmp_path):
    for index in range(2):
        (tmp_path / f"run{index}").mkdir()
        Image.new("L", (4, 4), 10 * index).save(tmp_path / f"run{index}/0.bmp")
        pd.DataFrame({"obs": ["0.bmp"], "action": 0.5}).to_parquet(tmp_path / f"run{index}/log.parquet")
    assert get_frame_numbers(load_dataset(tmp_path), "obs") == [0, 0, 1, 1]


def test_paths_are_categories_only_if_declared(root):
    table = TABLE.assign(Camera="missing.jpg")
    with pytest.raises(ValueError, match=r"Column 'Camera': .*missing\.jpg does not exist.*'categories'"):
        load_table(root, table, observation_keys="camera")
    with pytest.raises(ValueError, match="does not exist"):
        load_dataset(table.astype({"Camera": "category"}), observation_keys="camera")
    data = load_table(root, table, columns={"observations": "camera", "categories": "camera"})
    assert data.decode_observations()["Camera"][0] == "missing.jpg"
    with pytest.raises(ValueError, match="Row 3, column 'Camera': the cell is empty"):
        load_table(root, TABLE.replace("frames/1.png", ""), image_size=(8, 8))
    with pytest.raises(ValueError, match="no observation column has paths"):
        load_table(root, observation_keys="obs_speed", image_size=(8, 8))


def test_join_and_save_keep_the_images(root, tmp_path):
    options = {"observation_keys": ["season", "camera"], "image_size": (8, 8)}
    data = load_table(root, TABLE[:3], **options).join(load_table(root, TABLE[3:].assign(season="fall"), **options))
    data.save(tmp_path / "saved")
    frame = load_dataset(tmp_path / "saved").decode_observations()
    assert [image[0, 0, 0] // 10 for image in frame["Camera"]] == ROWS.tolist() and frame["season"][3] == "fall"


@pytest.mark.usefixtures("cached_onnx_registry")
@pytest.mark.parametrize("names", [[], ["obs_speed"], ["obs_speed", "season"]])
def test_loaded_model_takes_arrays_and_paths(root, names):
    data = load_table(root, observation_keys=["camera", *names], image_size=(36, 36))
    make_small_model(BC, None, data, batch_size=4).learn(2).save(file := io.BytesIO())
    model = BC.load(file)
    frame = data.decode_observations()
    expected = model.policy.predict(data[0].observations, deterministic=True)[0][:3]
    assert np.ptp(expected) > 0
    paths = TABLE.assign(Camera=[root / path for path in TABLE["Camera"]])
    raw_frames = np.stack([Image.open(path) for path in paths["Camera"][:3]])
    for batch in frame[:3], frame[:3].to_dict("list"), paths[:3], frame[:3].assign(Camera=list(raw_frames)):
        np.testing.assert_allclose(model.predict(batch, deterministic=True)[0], expected, atol=1e-6)
    for row in frame.iloc[1].to_dict(), paths.iloc[1]:
        np.testing.assert_allclose(model.predict(row, deterministic=True)[0], expected[1], atol=1e-6)
    with pytest.raises(ValueError, match="an image or its path for 'camera'"):
        model.predict({"obs_speed": 1, "season": "winter"})
    if "season" in names:
        session = onnxruntime.InferenceSession(model.export(root / "model"))
        inputs = {"camera": raw_frames, "season": frame["season"][:3].to_numpy(object)}
        actions = session.run(["action"], inputs | {"obs_speed": np.float32([0, 1, 2])})[0]
        np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("source", ["run/logs/log.csv", "run/logs"])
def test_cache_detects_changed_images(root, tmp_path, source):
    shutil.copytree(root / "frames", tmp_path / "run/frames")
    (tmp_path / "run/logs").mkdir()
    TABLE.assign(Camera="../" + TABLE["Camera"]).to_csv(tmp_path / "run/logs/log.csv", index=False)
    options = {"image_size": (8, 8), "cache": tmp_path / "cache"}
    load_dataset(tmp_path / source, **options)
    (tmp_path / "run").rename(tmp_path / "moved")
    path = tmp_path / source.replace("run", "moved")
    assert get_frame_numbers(load_dataset(path, **options)) == [0, 1, 2, 2, 3, 4, 5, 5]
    shutil.copyfile(root / "frames/7.png", tmp_path / "moved/frames/4.png")
    with pytest.raises(ValueError, match="may be stale"):
        load_dataset(path, **options)
