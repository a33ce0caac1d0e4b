import functools
import os
from pathlib import Path

import pytest
import torch as th

th.set_num_threads(1)  # the suite runs in two processes


@pytest.fixture(scope="session", autouse=True)
def minari_root(tmp_path_factory):
    """Keeps recipes out of the user's own Minari directory, and renders without a display."""
    root = tmp_path_factory.mktemp("minari")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(root))
        patch.setenv("SDL_VIDEODRIVER", "dummy")
        patch.setenv("SDL_AUDIODRIVER", "dummy")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield root


@pytest.fixture(scope="module")
def cached_onnx_registry():
    """The exporter spends over a third of its time in listing the same operators again."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def fail_download(dataset_id):
        raise ValueError(f"Couldn't find any compatible version of dataset {dataset_id}")

    monkeypatch.setattr("minari.download_dataset", fail_download)


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("SB3_RVS_TEST_DATA", "absent"))
    if not directory.is_dir():
        pytest.skip("SB3_RVS_TEST_DATA does not name a directory")
    return directory
