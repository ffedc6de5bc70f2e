"""Exports a `Network` as one ONNX file."""

import contextlib
import json
import logging
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from ..atomic import check_writable
from ..errors import InputError, TrainingError
from ..runs.ownership import reject_irreplaceable_output, write_output
from .network import Network

_TOLERANCE = 2e-3
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # Protobuf's limit, less an allowance for the graph.


class _ProbabilityNetwork(nn.Module):
    """Maps (N, 3, S, S) RGB images from 0 to 1 to the (N, K) probabilities of `network`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network((images * 255).round().permute(0, 2, 3, 1))
        return logits.softmax(1)


def export_onnx(network: Network, output_path: Path) -> float:
    """Write `network` to `output_path`, and return the largest difference between onnxruntime's and torch's outputs.

    They are compared on a batch of another size than the traced one, and the file is written only if they agree.
    `Model.export` documents the errors.
    """
    if output_path.suffix != ".onnx":
        raise InputError(f"--out must end in .onnx, and {output_path.name} does not")
    check_writable(output_path)
    reject_irreplaceable_output(output_path)
    weight_bytes = sum(tensor.nbytes for tensor in network.state_dict().values())
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise InputError(f"the model's weights occupy {weight_bytes:,} bytes, and one ONNX file is limited to 2 GB")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ImportError as error:
        raise InputError(f"export needs {error.name}: pip install 'usb-simis[onnx]'") from None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    onnxruntime.disable_telemetry_events()

    model, resize_spec = _ProbabilityNetwork(network).eval(), network.resize_spec
    noise = torch.rand(5, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    images = (nn.functional.interpolate(noise, resize_spec.size, mode="bilinear") * 255).round() / 255
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They contain stack traces with local paths.
    preprocessing = {**resize_spec._asdict(), "input": "float32, (batch, 3, size, size), RGB from 0 to 1"}
    program.model.metadata_props.update(
        classes=json.dumps(network.metadata.classes), preprocessing=json.dumps(preprocessing)
    )
    with write_output(output_path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        (probabilities,) = session.run(None, {"images": images.numpy()})
        difference: float = (torch.from_numpy(probabilities) - model(images)).abs().max().item()
        if not difference <= _TOLERANCE:  # Also true for NaN.
            raise TrainingError(f"the exported model's probabilities differ from torch's by {difference:.2g}")
    return difference
