"""Writing a policy as an ONNX graph from raw observations to actions."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_rvs.buffers.tensors import as_tensor
from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.files import write_atomically
from sb3_rvs.data.formats.robotics.cameras import get_image_sizes
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.policies.maskable import MaskablePolicy
from sb3_rvs.policies.raw_frames import resize_in_graph
from sb3_rvs.training.optimization import get_optimizers

OPSET = 18


class _Graph(nn.Module):
    """A copy of a policy on the CPU, with the pre- and postprocessing of ``predict``."""

    def __init__(self, policy: EncoderPolicy, channels_last: bool) -> None:
        super().__init__()
        policy.set_training_mode(False)
        self.policy = copy.deepcopy(policy, dict.fromkeys(map(id, get_optimizers(policy)))).cpu().requires_grad_(False)
        for module in self.policy.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.dtype == th.bool and buffer.ndim == 0:  # the graph takes only the branch that is set
                    delattr(module, name)
                    setattr(module, name, bool(buffer))
        space = policy.observation_space
        self.is_dict = isinstance(space, spaces.Dict)
        self.parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        sizes = {name: policy.camera_sizes.get(name if self.is_dict else "") for name in self.parts}
        self.camera_sizes = {name: size for name, size in sizes.items() if size}
        self.transposed = {name for name, part in self.parts.items() if channels_last and is_image_space(part)}
        self.transposed |= self.camera_sizes.keys()
        self.input_names = list(self.parts)
        if policy.uses_action_masks:
            self.input_names.append("action_masks_input" if "action_masks" in self.parts else "action_masks")
        self.uses_float64 = policy.needs_float64()
        if not self.uses_float64:
            self.policy.float()

    def _get_dtype(self, space: spaces.Space) -> np.dtype:
        dtype = np.dtype(space.dtype)
        return np.dtype(np.float32) if dtype.kind == "f" and not (self.uses_float64 and dtype == np.float64) else dtype

    def make_example_inputs(self) -> tuple[th.Tensor, ...]:
        """Return a batch of two, because tracing treats a batch size of 1 as fixed."""
        inputs = []
        for name, part in self.parts.items():
            values = np.full((2, *self.policy.time_axis, *(part.shape or ())), getattr(part, "start", 0))
            values = np.moveaxis(values, -3, -1) if name in self.transposed else values
            if name in self.camera_sizes:
                values = np.zeros((*values.shape[:-3], *self.camera_sizes[name], values.shape[-1]), np.uint8)
            inputs.append(as_tensor(values.astype(self._get_dtype(part)), th.device("cpu")))
        if isinstance(self.policy, MaskablePolicy) and self.policy.uses_action_masks:
            inputs.append(th.ones((2, self.policy.flag_count), dtype=th.bool))
        return tuple(inputs)

    def forward(self, *inputs: th.Tensor) -> dict[str, th.Tensor]:
        named = dict(zip(self.parts, inputs, strict=False))
        for name in self.camera_sizes:
            named[name] = resize_in_graph(named[name], get_image_sizes(self.parts[name])[""])
        named |= {name: named[name].movedim(-1, -3) for name in self.transposed}
        observations = named if self.is_dict else named["observation"]
        if isinstance(self.policy, MaskablePolicy) and self.policy.uses_action_masks:
            outputs = self.policy.masked_graph_outputs(observations, inputs[-1])
        else:
            outputs = self.policy.graph_outputs(observations)
        return {name: x if name == "confidences" else self._convert_actions(x) for name, x in outputs.items()}

    def _convert_actions(self, flat: th.Tensor) -> th.Tensor:
        space = self.policy.action_space
        actions = flat.reshape(*flat.shape[:-1], *(space.shape or ()))
        if isinstance(space, spaces.Box):
            actions = actions.clamp(th.tensor(space.low, dtype=flat.dtype), th.tensor(space.high, dtype=flat.dtype))
        dtype = as_tensor(np.zeros(1, self._get_dtype(space)), th.device("cpu")).dtype
        return (actions.round() if actions.is_floating_point() and not dtype.is_floating_point else actions).to(dtype)


def write_onnx(
    policy: EncoderPolicy, path: str | os.PathLike, channels_last: bool, metadata: Mapping[str, object]
) -> Path:
    """Write one file atomically, and return its path.

    :param channels_last: Whether the environment's images are (H, W, C), while the policy's are (C, H, W).
    :param metadata: Entries other than None are stored as JSON in the file's metadata.
    """
    import_optional("onnxscript", "onnx", "Exporting a policy")
    target = Path(path).expanduser()
    if target.is_dir():
        raise ValueError(f"{target} is a directory. Name a file, such as policy.onnx.")
    if target.suffix.lower() == ".zip":
        raise ValueError(f"{target} is a name for a saved model, which this would replace. Use the suffix .onnx.")
    target = target if target.suffix else target.with_suffix(".onnx")
    graph = _Graph(policy, channels_last).eval()
    inputs, batch = graph.make_example_inputs(), th.export.Dim("batch")
    outputs = [f"{name}_output" if name in graph.parts else name for name in graph(*inputs)]
    with _silence_exporter():
        shapes = (tuple({0: batch} for _ in inputs),)
        program = th.onnx.export(graph, inputs, dynamic_shapes=shapes, opset_version=OPSET, verbose=False)
    assert program is not None
    written = program.model.graph
    if any(value.shape is None or isinstance(value.shape[0], int) for value in written.inputs):
        raise ValueError("The graph would take only one batch size. In your extractor, use x.shape[0], not len(x).")
    for value in (value for node in written for value in node.outputs):
        value.name = f"/{value.name}"  # an observation's key may be any name, even one that the exporter has used
    for value, name in zip([*written.inputs, *written.outputs], [*graph.input_names, *outputs], strict=True):
        value.name = name
    program.model.metadata_props.update({name: json.dumps(item) for name, item in metadata.items() if item is not None})
    with write_atomically(target) as temporary_path:
        program.save(temporary_path, external_data=False)
    return target


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the exporter's messages about its own internals and a missing torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
