"""The keypoint encoder, its crops, and timm backbones."""

import io
import math

import numpy as np
import pytest
import timm
import torch as th
from helpers import make_log, run_onnx

from sb3_rvs import BC, IQL, AtomsOfBehavior, Muon
from sb3_rvs.networks.keypoints import ImageSettings, KeypointEncoder, compute_keypoints
from sb3_rvs.training.engine import set_noise_generator

SIDE = 40


def make_dot_log(row_count=200, seed=0):
    """Return frames with one white square. The action is its position minus the state, which has a large scale."""
    rng = np.random.default_rng(seed)
    positions, states = rng.integers(4, SIDE - 8, (row_count, 2)), rng.uniform(-0.5, 0.5, (row_count, 2))
    frames = np.zeros((row_count, SIDE, SIDE, 3), np.uint8)
    for frame, (row, column) in zip(frames, positions, strict=True):
        frame[row : row + 4, column : column + 4] = 255
    return make_log(
        (row_count,),
        terminated=True,
        observations={"camera": frames, "state": 5000 + 1000 * states},
        next_observations=None,
        actions=(positions / SIDE - states).astype(np.float32),
    )


def make_model(algorithm=BC, batch_size=4, history=1, **policy_kwargs):
    settings = {"batch_size": batch_size, "history": history, "policy_kwargs": {"net_arch": [32]} | policy_kwargs}
    return algorithm("MultiInputPolicy", None, make_dot_log(), seed=0, **settings)


@pytest.fixture
def published_model(monkeypatch):
    """Replace timm's download with a fixed model, and return it and the list of requests."""
    create_model, requests = timm.create_model, []
    model = create_model("test_resnet", features_only=True, out_indices=(-1,))

    def create_offline(name, pretrained=False, **kwargs):
        if pretrained:
            requests.append(name)
        return model if pretrained else create_model(name, **kwargs)

    monkeypatch.setattr(timm, "create_model", create_offline)
    return model, requests


def test_keypoints_match_hand_computed_values():
    # The weights of the cells of a 1 x 2 map are 1/4 and 3/4, and their centers are at 1/4 and 3/4 of its width.
    positions, strengths = compute_keypoints(th.tensor([[[0.0, math.log(3)]]]), (1, 2))
    np.testing.assert_allclose(positions, [[[0.5, 0.625]]], atol=1e-6)
    np.testing.assert_allclose(strengths, [[math.log(2)]], atol=1e-6)


def test_crops_are_random_only_in_training():
    encoder = KeypointEncoder((3, SIDE, SIDE), ImageSettings("spatial_softmax", 0.9, False, False))
    set_noise_generator(th.Generator().manual_seed(0), encoder)
    images = th.arange(SIDE * SIDE).view(1, SIDE, SIDE, 1).expand(400, -1, -1, 3)
    crops, corners = encoder.crop(images)
    assert len(corners.unique(dim=0)) == 25 and crops.shape == (400, 36, 36, 3)
    assert crops[:, 0, 0, 0].tolist() == (corners[:, 0] * SIDE + corners[:, 1]).tolist()
    assert th.equal(encoder.eval().crop(images)[0], images[:, 2:38, 2:38])


def test_keypoint_positions_do_not_depend_on_the_crop():
    encoder = KeypointEncoder((1, SIDE, SIDE), ImageSettings("spatial_softmax", 0.8, False, False), features_dim=3)
    encoder.backbone, encoder.keypoints.weight.data = th.nn.Identity(), th.ones(1, 1)
    set_noise_generator(th.Generator().manual_seed(0), encoder)
    images = th.zeros(20, 1, SIDE, SIDE)
    images[:, 0, 10, 25] = 50
    np.testing.assert_allclose(encoder(images).detach()[:, :2], [[4 * 10.5 / SIDE - 2, 4 * 25.5 / SIDE - 2]] * 20, 1e-5)


def test_default_encoder_learns_a_position_beside_a_large_state():
    model, held_out = make_model(batch_size=16, net_arch=[64]).learn(300), make_dot_log(50, seed=1)
    actions, _ = model.predict(held_out["observations"], deterministic=True)
    assert np.abs(actions - held_out["actions"]).mean() < 0.05  # the state alone gives 0.17


@pytest.mark.parametrize("algorithm", [AtomsOfBehavior, IQL])
def test_no_batch_of_images_exceeds_the_batch_size(algorithm, monkeypatch):
    sizes, forward = [], KeypointEncoder.forward
    monkeypatch.setattr(KeypointEncoder, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
    model = make_model(algorithm, batch_size=8, history=2)
    assert sizes == []
    model.learn(2, log_interval=1)
    assert set(sizes) == {8}


def test_validation_encodes_few_samples_of_a_small_dataset(monkeypatch):
    sizes, forward = [], KeypointEncoder.forward
    monkeypatch.setattr(KeypointEncoder, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
    log = make_log((5, 5), observations=np.zeros((10, SIDE, SIDE, 3), np.uint8), next_observations=None)
    BC("CnnPolicy", None, log, batch_size=4, validation_fraction=0.5).validation_loss()
    assert sizes == [4] * 5


def test_without_image_history_only_the_current_frame_matters():
    model, observations = make_model(history=2, image_history=False).learn(2), make_dot_log(2)["observations"]
    first, second = ({key: rows[index] for key, rows in observations.items()} for index in (0, 1))

    def predict_after(previous):
        return model.predict(second, model.predict(previous)[1], deterministic=True)[0].tolist()

    assert predict_after(first) == predict_after(first | {"camera": second["camera"]}) != predict_after(second)


def test_chunk_learners_train_the_convolutions_with_muon_by_default():
    make_model(AtomsOfBehavior).learn(1).save(file := io.BytesIO())
    model = AtomsOfBehavior.load(file)
    assert "momentum" in model.policy.optimizer.state[model.policy.encoder.cnns[0].backbone[0].weight]
    assert type(model.policy.optimizer) is Muon and model.lr_schedule(1) == 3e-3
    other = make_model(AtomsOfBehavior, optimizer_class=th.optim.AdamW)
    assert type(other.policy.optimizer) is th.optim.AdamW and other.lr_schedule(1) == 1e-3


@pytest.mark.parametrize("is_frozen", [False, True])
def test_pretrained_backbone_downloads_once_and_learns_unless_frozen(is_frozen, published_model):
    (published, requests), file = published_model, io.BytesIO()
    model = make_model(image_encoder="test_resnet", freeze_backbone=is_frozen).learn(1, log_interval=None)
    model.save(file)
    loaded, observations = BC.load(file), make_dot_log(3)["observations"]
    assert requests == ["test_resnet"]
    np.testing.assert_array_equal(*(m.predict(observations, deterministic=True)[0] for m in (model, loaded)))
    encoder = loaded.policy.encoder.cnns[0]
    assert encoder.pixel_mean.tolist() == [127.5] * 3
    assert all(map(th.equal, encoder.backbone.buffers(), published.buffers(), strict=True))  # BatchNorm's statistics
    pairs = zip(encoder.backbone.parameters(), published.parameters(), strict=True)
    # Adam's first step has the size of the learning rate, which is a tenth of 1e-3.
    assert max((new - old).abs().max().item() for new, old in pairs) == pytest.approx(0 if is_frozen else 1e-4, 0.01)


def test_transformer_from_scratch_exports(tmp_path, cached_onnx_registry):
    model = make_model(image_encoder="test_vit", pretrained=False).learn(1)
    observations = make_dot_log(3)["observations"]
    exported = run_onnx(model.export(tmp_path / "policy"), observations)["action"]
    np.testing.assert_allclose(exported, model.predict(observations, deterministic=True)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("policy_kwargs", "message"),
    [
        ({"image_encoder": "resnet-18"}, r"timm.list_models\(\), not 'resnet-18'"),
        ({"image_encoder": "resnet18.x:y"}, r"timm.list_models\(\)"),
        ({"image_encoder": "resnet18.unknown_tag"}, "timm cannot build"),
        ({"freeze_backbone": True}, "needs a timm model"),
        ({"crop_fraction": 84}, "crop_fraction"),
    ],
)
def test_invalid_image_settings_raise(policy_kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_model(**policy_kwargs)


def test_backbone_without_an_image_raises():
    with pytest.raises(ValueError, match="no image to read"):
        BC("MlpPolicy", None, make_log(), policy_kwargs={"image_encoder": "resnet18"})
