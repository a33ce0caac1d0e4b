"""Wrapping a policy's ONNX graph with the translation between a table's values and the policy's codes."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np

from sb3_rvs.common.files import write_atomically
from sb3_rvs.common.types import Kwargs
from sb3_rvs.data.columns import ACTION_VALUES_KEY, TRAINED_CATEGORIES_KEY, Metadata
from sb3_rvs.data.columns.actions import ActionValues
from sb3_rvs.data.columns.frames import get_label
from sb3_rvs.data.columns.observations import CATEGORIES, MISSING, ObservationEncoding
from sb3_rvs.data.columns.values import Value, has_text, make_array

if TYPE_CHECKING:
    import onnx

_PREFIX = "/policy/"
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2
_ACTION_OUTPUTS = ("action", "chunk", "atoms")


def write_table_onnx(
    write_policy: Callable[[Path], Path],
    path: str | os.PathLike,
    encoding: ObservationEncoding | None,
    metadata: Metadata,
) -> Path:
    """Write a graph that takes one input per encoded column and returns logged actions, and return its path.

    :param write_policy: Writes the graph of the policy alone, and raises ``ValueError`` for an invalid path.
    """
    if (target := Path(path).expanduser()).is_dir():
        return write_policy(target)
    with TemporaryDirectory() as directory:
        policy_path = write_policy(Path(directory, target.name))
        import onnx.compose  # write_policy has checked that it is installed.

        model = onnx.compose.add_prefix(onnx.load(policy_path, format="protobuf"), _PREFIX)
    builder = _GraphBuilder(model.graph)
    builder.connect_inputs(None if encoding is None or encoding.is_identity else encoding, metadata)
    builder.connect_outputs(values := metadata.get(ACTION_VALUES_KEY))
    if any(node.domain == _ML_DOMAIN for node in model.graph.node):
        model.opset_import.add(domain=_ML_DOMAIN, version=_ML_OPSET)
    if values:
        model.metadata_props.add(key=ACTION_VALUES_KEY, value=json.dumps(values))
    with write_atomically(target := target.with_name(policy_path.name)) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
    return target


class _GraphBuilder:
    """Replaces the inputs and outputs of a graph whose names all start with ``_PREFIX``."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        import onnx

        self._onnx, self._graph = onnx, graph
        self._policy_nodes, self._policy_inputs, self._policy_outputs = map(
            list, (graph.node, graph.input, graph.output)
        )
        for name in ("node", "input", "output"):
            graph.ClearField(name)

    def connect_inputs(self, encoding: ObservationEncoding | None, metadata: Metadata) -> None:
        """Add the inputs, the nodes that encode them, and then the policy's nodes."""
        inputs = {value.name.removeprefix(_PREFIX): value for value in self._policy_inputs}
        if encoding is not None:
            entries = {key: inputs.pop(key) for key in encoding.entries}
            self._encode_columns(encoding, entries, metadata)
        for name, value in inputs.items():
            self._add_node(
                "Identity", self._add_input(name, self._get_dtype(value), _get_shape(value)), output=value.name
            )
        self._graph.node.extend(self._policy_nodes)

    def _encode_columns(
        self, encoding: ObservationEncoding, entries: dict[str, onnx.ValueInfoProto], metadata: Metadata
    ) -> None:
        labels = {name: get_label(name, metadata) for name in encoding.widths}
        keys = {name: key for key, names in encoding.entries.items() if key != MISSING for name in names}
        encoded, indicators = {}, {}
        for name, width in encoding.widths.items():
            entry = entries[keys[name]]
            shape, dtype = _get_shape(entry)[:-1], self._get_dtype(entry)  # This includes the axis of a history.
            if keys[name] == CATEGORIES:
                codes = encoding.get_codes(name)
                trained = metadata.get(TRAINED_CATEGORIES_KEY, {}).get(name, list(codes))
                encoded[name] = self._encode_category(labels[name], shape, codes, trained)
                continue
            numbers = self._add_input(labels[name], dtype, shape + [width] * (width > 1))
            numbers = numbers if width > 1 else self._add_axis(numbers)
            is_missing = self._add_node("IsNaN", numbers)
            if name in encoding.fill_values:
                encoded[name] = self._add_node(
                    "Where", is_missing, np.array(encoding.fill_values[name], dtype), numbers
                )
                indicators[name] = self._add_node("Gather", is_missing, np.array([0]), axis=-1)
            else:
                encoded[name] = self._reject(numbers, dtype, is_missing, f"empty cell in {labels[name]}")
        for key, names in encoding.entries.items():
            vector = self._add_node("Concat", *((indicators if key == MISSING else encoded)[n] for n in names), axis=-1)
            self._cast(vector, self._get_dtype(entries[key]), output=entries[key].name)

    def _encode_category(self, label: str, shape: list[int | str], codes: dict[Value, int], values: list[Value]) -> str:
        """Add the input ``label``, which accepts only ``values``, and return its codes with a last axis of size 1."""
        if has_text(codes):
            exact = {"" if value is None else str(value): index for index, value in enumerate(values)}
            keys = {normalize(form, x): index for form in ("NFC", "NFD") for x, index in exact.items()} | exact
            attributes: Kwargs = {"keys_strings": list(keys), "values_int64s": [*keys.values()], "domain": _ML_DOMAIN}
            cells = self._add_input(label, np.dtype(object), shape)
            indices = self._add_axis(self._add_node("LabelEncoder", cells, default_int64=len(values), **attributes))
        else:
            known = make_array(values).astype(make_array(list(codes)).dtype)
            cells = self._add_axis(self._add_input(label, known.dtype, shape))
            matches = self._add_node("Equal", cells, known)
            if known.dtype.kind == "f":
                is_missing = self._add_node("And", self._add_node("IsNaN", cells), np.isnan(known))
                matches = self._add_node("Or", matches, is_missing)
            # ArgMax returns the first match, or else the padding.
            padding = np.array([0, 1]), np.array(1, np.int32), np.array([-1])
            indices = self._add_node("ArgMax", self._add_node("Pad", self._cast(matches, np.int32), *padding), axis=-1)
        table = np.array([codes[value] for value in values])  # The index of any other value is out of bounds.
        return self._add_node("Gather", table, indices, name=f"unknown category in {label}")

    def _reject(self, values: str, dtype: np.dtype, is_invalid: str, name: str) -> str:
        """Return ``values`` through a node with this ``name`` that fails if a flag of ``is_invalid`` is set."""
        zeros = self._add_node("Gather", np.zeros(1, dtype), self._cast(is_invalid, np.int64), name=name)
        return self._add_node("Add", values, zeros)

    def connect_outputs(self, values: ActionValues | None) -> None:
        """Add the outputs, with the logged ``values`` instead of the actions' codes."""
        input_names = {value.name for value in self._graph.input}
        for value in self._policy_outputs:
            name, dtype = value.name.removeprefix(_PREFIX), self._get_dtype(value)
            output = f"{name}_output" if name in input_names else name
            if values and name.removesuffix("_output") in _ACTION_OUTPUTS:
                table = make_array([item for part in values for item in part])
                table = table.astype(str).astype(object) if table.dtype.hasobject else table
                offsets = np.cumsum([0, *map(len, values[:-1])]).squeeze()
                self._add_node("Gather", table, self._add_node("Add", value.name, offsets), output=output)
                dtype = table.dtype
            else:
                self._add_node("Identity", value.name, output=output)
            self._graph.output.append(self._make_value_info(output, dtype, _get_shape(value)))

    def _add_node(self, operator: str, *inputs: str | np.ndarray, output: str | None = None, **attributes: Any) -> str:
        """Append a node whose ``inputs`` are names or constants, and return the name of its output."""
        names = [item if isinstance(item, str) else self._add_constant(item) for item in inputs]
        output = output or f"/table/node_{len(self._graph.node)}"
        self._graph.node.append(self._onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"/table/constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _add_input(self, name: str, dtype: np.dtype, shape: Sequence[int | str]) -> str:
        self._graph.input.append(self._make_value_info(name, dtype, shape))
        return name

    def _add_axis(self, values: str) -> str:
        return self._add_node("Unsqueeze", values, np.array([-1]))

    def _cast(self, values: str, dtype: np.dtype | type, output: str | None = None) -> str:
        return self._add_node(
            "Cast", values, output=output, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def _make_value_info(self, name: str, dtype: np.dtype, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
        return self._onnx.helper.make_tensor_value_info(name, self._onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)

    def _get_dtype(self, value: onnx.ValueInfoProto) -> np.dtype:
        return self._onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _get_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    return [dimension.dim_param or dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
