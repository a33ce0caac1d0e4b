"""Saved models that declare more than they store raise ValueError before the allocation."""

import io
import json
import zipfile

import pytest
import torch as th
from helpers import SMALL_POLICY, have_same_weights, make_small_model
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_rvs import BC, IQL, AtomsOfBehavior
from sb3_rvs.checkpoints import limits

TOO_LARGE = "declare a far larger policy"


class TruncatedBackbone(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        th.empty(limits.BYTE_MARGIN)  # layers that are built and then dropped


def save_to_buffer(algorithm=BC, **kwargs):
    make_small_model(algorithm, **kwargs).save(file := io.BytesIO())
    return file


def repack(file, entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(output := io.BytesIO(), "w", compression) as target:
        for name, content in ({name: source.read(name) for name in source.namelist()} | entries).items():
            target.writestr(name, content)
    return output


def replace_settings(file, **settings):
    return repack(file, {"data": json.dumps(json.loads(zipfile.ZipFile(file).read("data")) | settings)})


def encode_space(**description):
    return {":space:": json.dumps(description)}


@pytest.fixture(scope="module")
def model_zip():
    return save_to_buffer()


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (BC, {"policy_kwargs": {"net_arch": [10**6, 10**6]}}),
        (BC, {"policy_kwargs": {"net_arch": [10**30]}}),
        (BC, {"policy_kwargs": {"net_arch": [1] * 10_000}}),
        (BC, {"policy_kwargs": {"head": "categorical", "n_bins": 10**11}}),
        (IQL, {"policy_kwargs": SMALL_POLICY | {"n_critics": 10**9}}),
        (IQL, {"policy_kwargs": {"n_frequencies": 10**11}}),
        (AtomsOfBehavior, {"n_atoms": 10**11}),
        (AtomsOfBehavior, {"history": 10**11}),
    ],
)
def test_architecture_larger_than_stored_weights_raises(algorithm, settings, monkeypatch):
    monkeypatch.setattr(limits, "TENSOR_COUNT_MARGIN", 50)
    file = replace_settings(save_to_buffer(algorithm), **settings)
    with pytest.raises(ValueError, match=TOO_LARGE):
        algorithm.load(file)


@pytest.mark.parametrize("name", ["observation_space", "action_space"])
@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"type": "Discrete", "n": 10**12, "start": 0}, TOO_LARGE),
        ({"type": "MultiBinary", "n": 10**12}, TOO_LARGE),
        ({"type": "MultiDiscrete", "nvec": [10**12, 2], "start": [0, 0], "dtype": "int64"}, TOO_LARGE),
        ({"type": "Box", "shape": [10**6, 10**6], "low": 0, "high": 1, "dtype": "float32"}, "shape"),
    ],
)
def test_space_larger_than_stored_weights_raises(model_zip, name, description, message):
    with pytest.raises(ValueError, match=message):
        BC.load(replace_settings(model_zip, **{name: encode_space(**description)}))


def test_user_extractor_can_allocate_more_than_it_stores():
    model = BC.load(save_to_buffer(policy_kwargs=SMALL_POLICY | {"features_extractor_class": TruncatedBackbone}))
    assert isinstance(model.policy.features_extractor, TruncatedBackbone)


@pytest.mark.parametrize("depth", [40, 200_000])
def test_deeply_nested_settings_and_spaces_raise(model_zip, depth):
    space = '{"type": "Tuple", "subspaces": [' * depth + "]}" * depth
    for file in (
        repack(model_zip, {"data": '{"note": ' + "[" * depth + "]" * depth + "}"}),
        replace_settings(model_zip, observation_space={":space:": space}),
    ):
        with pytest.raises(ValueError, match="nested more than 32 levels"):
            BC.load(file)


def test_malformed_settings_raise(model_zip):
    with pytest.raises(ValueError, match="non-numeric dtype"):
        BC.load(replace_settings(model_zip, note={":array:": [[1] * 10_000, "S1000000000"]}))
    with pytest.raises(ValueError, match="damaged"):
        BC.load(repack(model_zip, {"data": "[]"}))


def test_decompression_bombs_raise(model_zip, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_MARGIN", 0)
    th.save({"weight": th.zeros(10**6)}, weights := io.BytesIO())
    outer_bomb = repack(model_zip, {"policy.pth": weights.getvalue()}, zipfile.ZIP_DEFLATED)
    inner_bomb = repack(model_zip, {"policy.pth": repack(weights, {}, zipfile.ZIP_DEFLATED).getvalue()})
    for load in (BC.load, BC.load(model_zip).set_parameters):
        for file in (outer_bomb, inner_bomb):
            with pytest.raises(ValueError, match=r"entries expand to .* repack it"):
                load(file)


def test_repacked_zip_loads_only_with_deflate(model_zip):
    assert have_same_weights(BC.load(repack(model_zip, {}, zipfile.ZIP_DEFLATED)), BC.load(model_zip))
    with pytest.raises(ValueError, match="compression method"):
        BC.load(repack(model_zip, {}, zipfile.ZIP_BZIP2))


def test_policy_file_has_the_limits_of_a_zip(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_MARGIN", 0)
    policy, path = make_small_model(BC).policy, tmp_path / "policy.pt"
    policy.save(path)
    saved, shared, nested = th.load(path), [], []
    for _ in range(20):
        shared, nested = [shared] * 9, [[nested]]
    for arguments, message in (
        ({"net_arch": [10**6, 10**6]}, TOO_LARGE),
        ({"net_arch": [3]}, "do not fit"),
        ({"net_arch": shared}, "expands to more than"),
        ({"net_arch": nested}, "nested more than 32 levels"),
        ({"padding": th.zeros(10**6)}, "entries expand to"),
    ):
        th.save(saved | {"data": saved["data"] | arguments}, file := io.BytesIO())
        path.write_bytes(repack(file, {}, zipfile.ZIP_DEFLATED).getvalue())
        with pytest.raises(ValueError, match=message):
            type(policy).load(path)
