"""Converts FP32 graphs to FP16 or static INT8, with the explicit types of a strongly typed TensorRT build."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from edge_asd_export.graphs import get_external_data_path, requires_fp32, save_graph

InputFeed = dict[str, np.ndarray]

_MATMUL_OPS = {"Conv", "Gemm", "MatMul"}
# These run in FP16 if their inputs are FP16. Reductions, norms and softmax are excluded.
_PASSTHROUGH_OPS = {"Add", "Concat", "Div", "Erf", "Flatten", "MaxPool", "Mul", "Relu", "Reshape", "Sigmoid"}
_PASSTHROUGH_OPS |= {"Slice", "Split", "Tanh", "Transpose", "Unsqueeze"}
_MAX_FP16_ACTIVATION = 65_504 / 8  # Headroom for audio that is louder than the calibration feeds.


class _FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[InputFeed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> InputFeed | None:
        return next(self._feeds, None)


def convert_precision(path: Path, precision: str, feeds: Sequence[InputFeed]) -> None:
    """Convert the FP32 graph at `path` to "fp16" or "int8" in place. `feeds` calibrate activation ranges."""
    convert_graph = _convert_to_fp16 if precision == "fp16" else _convert_to_int8
    with TemporaryDirectory(dir=path.parent) as scratch_directory, _suppress_log_warnings():
        save_graph(convert_graph(path, feeds, Path(scratch_directory)), path)


def _load_preprocessed_graph(path: Path) -> onnx.ModelProto:
    """Load a graph with every value's type inferred, and every constant converted to an initializer."""
    onnx.shape_inference.infer_shapes_path(path)
    model = onnx.load(path)
    graph, nodes = model.graph, []
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            value = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in weights:  # The tracer deduplicates weights.
            value = weights[node.input[0]]
        else:
            nodes.append(node)
            continue
        weights[node.output[0]] = initializer = graph.initializer.add()
        initializer.CopyFrom(value)
        initializer.name = node.output[0]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model


def _find_overflowing_activations(
    path: Path, feeds: Sequence[InputFeed], scratch_directory: Path
) -> set[str]:
    """Return the activations that may overflow FP16. A CPU run would not fail: it computes FP16 in FP32."""
    calibrator = quantization.create_calibrator(
        path,
        sorted(_MATMUL_OPS | _PASSTHROUGH_OPS),
        scratch_directory / "ranges.onnx",
        use_external_data_format=get_external_data_path(path).exists(),
    )
    calibrator.collect_data(_FeedReader(feeds))
    ranges = calibrator.compute_data()
    return {name for name in ranges if np.abs(ranges[name].range_value).max() > _MAX_FP16_ACTIVATION}


def _convert_to_fp16(path: Path, feeds: Sequence[InputFeed], scratch_directory: Path) -> onnx.ModelProto:
    """Run `_MATMUL_OPS` in FP16, and other operators in their widest input type, like torch's autocast.

    ONNX Runtime's converter casts to FP16 between any two nodes that it keeps in FP32, and spectra overflow
    in those casts.
    """
    overflowing_names = _find_overflowing_activations(path, feeds, scratch_directory)
    model = _load_preprocessed_graph(path)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    float_names = set(weights) | {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    nodes: list[onnx.NodeProto] = []
    fp16_outputs: set[str] = set()  # Values that are produced by an FP16 node.
    cast_names: set[str] = set()  # Values that already exist in both types.

    def get_typed_name(name: str, is_fp16: bool) -> str:
        return f"{name}.fp16" if is_fp16 else name

    def cast_value(name: str, to_fp16: bool) -> str:
        """Return the value's name in the requested type, adding a Cast node or an initializer if needed."""
        if name in float_names and to_fp16 != (name in fp16_outputs) and name not in cast_names:
            cast_names.add(name)
            if name in weights:
                fp16_weight = numpy_helper.to_array(weights[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(fp16_weight, get_typed_name(name, True)))
            else:
                data_type = TensorProto.FLOAT16 if to_fp16 else TensorProto.FLOAT
                inputs, outputs = [get_typed_name(name, not to_fp16)], [get_typed_name(name, to_fp16)]
                nodes.append(helper.make_node("Cast", inputs, outputs, f"{name}/Cast", to=data_type))
        return get_typed_name(name, to_fp16 and name in float_names)

    for node in graph.node:
        activations = [name for name in node.input if name in float_names and name not in weights]
        inherits_fp16 = (
            node.op_type in _PASSTHROUGH_OPS and bool(activations) and fp16_outputs.issuperset(activations)
        )
        allows_fp16 = not requires_fp32(node) and overflowing_names.isdisjoint([*node.input, *node.output])
        is_fp16 = allows_fp16 and (node.op_type in _MATMUL_OPS or inherits_fp16)
        node.input[:] = [cast_value(name, is_fp16) for name in node.input]
        if is_fp16:
            fp16_outputs.update(node.output)
            float_names.update(node.output)
            node.output[:] = [get_typed_name(name, True) for name in node.output]
        nodes.append(node)
    for output in graph.output:
        cast_value(output.name, False)
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.ClearField("value_info")
    used_names = {name for node in nodes for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    return model


def _convert_to_int8(path: Path, feeds: Sequence[InputFeed], scratch_directory: Path) -> onnx.ModelProto:
    """Insert symmetric Q/DQ nodes around the `_MATMUL_OPS` that have weights, with per-channel scales."""
    model = _load_preprocessed_graph(path)
    weight_shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}

    def is_excluded(node: onnx.NodeProto) -> bool:
        # A 1x1 shortcut carries all of a residual network's signal. Excluding it halves a student's error.
        weight_shape = weight_shapes.get(node.input[1])
        return requires_fp32(node) or weight_shape is None or weight_shape[2:] == [1, 1]

    excluded_names = [
        node.name for node in model.graph.node if node.op_type in _MATMUL_OPS and is_excluded(node)
    ]
    save_graph(model, path)
    quantization.quantize_static(
        path,
        scratch_directory / "int8.onnx",
        _FeedReader(feeds),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=sorted(_MATMUL_OPS),
        per_channel=True,
        nodes_to_exclude=excluded_names,
        use_external_data_format=get_external_data_path(path).exists(),
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": sorted(_MATMUL_OPS),
        },
    )
    return onnx.load(scratch_directory / "int8.onnx")


@contextmanager
def _suppress_log_warnings() -> Iterator[None]:
    """Suppress the quantiser's advice to preprocess the graph, which `_load_preprocessed_graph` has done."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
