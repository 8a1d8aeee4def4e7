"""Traces torch modules to ONNX graphs, and saves the graphs."""

import re
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import torch

from edge_asd_export.network import Network

OPSET = 17  # The first with LayerNormalization, which TensorRT needs to prevent overflow in a norm.
# A protobuf message is limited to 2 GiB, so larger weights are saved as external data.
MAX_EMBEDDED_WEIGHT_BYTES = 1_900_000_000


def export_network(network: Network, path: Path) -> None:
    example_inputs = network.compute_inputs(torch.zeros(2, network.window_samples, network.channels))
    inputs = {spec.name: tensor for spec, tensor in zip(network.inputs, example_inputs, strict=True)}
    trace_module(network, inputs, ["output"], path)


def trace_module(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], output_names: list[str], path: Path
) -> None:
    """Write `module.forward` to `path` as an FP32 graph whose only dynamic axis is the batch."""
    with TemporaryDirectory(dir=path.parent) as scratch_directory, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # All sizes except the batch are intentionally traced as constants.
        traced_path = Path(scratch_directory, "traced.onnx")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(traced_path),
            dynamo=False,
            opset_version=OPSET,
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *output_names)},
        )
        save_graph(onnx.load(traced_path), path)


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    data_path = get_external_data_path(path)
    data_path.unlink(missing_ok=True)  # onnx appends to an existing file.
    weight_bytes = sum(tensor.ByteSize() for tensor in model.graph.initializer)
    onnx.save(
        model, path, save_as_external_data=weight_bytes > MAX_EMBEDDED_WEIGHT_BYTES, location=data_path.name
    )


def get_external_data_path(graph_path: Path) -> Path:
    return graph_path.with_name(f"{graph_path.name}.data")


def requires_fp32(node: onnx.NodeProto) -> bool:
    """Return whether `node` is in a submodule named `front` or `exact`. Its name contains the module path."""
    return bool(re.search(r"[/.](front|exact)[/._]", node.name))
