"""Converts a JAX function of images to a plain ONNX graph, which old runtimes accept."""

import importlib.util
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from faceage_jax.errors import UserError
from faceage_jax.models import target
from faceage_jax.runtime import ort

OPSET, _IR_VERSION = 18, 8  # ONNX Runtime has had both since 2023.


def convert(function: Callable[..., Any], res: int, outputs: list[str], metadata: dict[str, str]) -> bytes:
    """Returns the content of an .onnx file whose input `images` has any batch size."""
    if not importlib.util.find_spec("jax2onnx"):
        raise UserError('ONNX export needs an extra. In the checkout, run: pip install ".[onnx]"')
    import onnx

    # This level folds constants, transposes and BatchNorm, and uses only standard operators.
    basic = ort.imported().GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory(prefix="faceage-") as folder:
        traced, folded = os.path.join(folder, "traced.onnx"), os.path.join(folder, "folded.onnx")
        _write_traced(function, res, outputs, traced)
        ort.session(traced, graph_optimization_level=basic, optimized_model_filepath=folded)
        model = onnx.load(folded)
    model.ir_version = _IR_VERSION
    del model.opset_import[:]  # ONNX Runtime lists all that it knows, and an older one would refuse them.
    model.opset_import.add(domain="", version=OPSET)
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _write_traced(function: Callable[..., Any], res: int, outputs: list[str], path: str) -> None:
    import jax2onnx
    import onnx_ir as ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    images = jax.ShapeDtypeStruct(("batch", res, res, 3), np.uint8)
    with target.tracing_for("onnx"), jax.numpy_rank_promotion("allow"):  # The converter relies on broadcasting.
        model: Any = jax2onnx.to_onnx(
            function, [images], model_name="faceage", opset=OPSET, input_names=["images"], return_mode="ir"
        )
    graph = model.graph
    for node in graph:
        _simplify(node)
    for number, name in enumerate(outputs):  # Two outputs can be one value, which the converter cannot name twice.
        value = graph.outputs[number]
        graph.outputs[number] = named = ir.Value(name=name, shape=value.shape, type=value.type)
        graph.append(ir.node("Identity", [value], outputs=[named]))
    ir.save(RemoveUnusedNodesPass()(model).model, path)


def _simplify(node: Any) -> None:
    """Replaces the converter's general forms with plain ones. It computes every shape at run time, for example."""
    import onnx_ir as ir

    shape, attributes = node.outputs[0].shape, {name: each.value for name, each in node.attributes.items()}
    sizes = [size if isinstance(size, int) else -1 for size in shape or ()]
    if node.op_type == "Reshape" and sizes and sizes.count(-1) <= 1:
        fixed = ir.node("Constant", [], {"value": ir.tensor(np.array(sizes, np.int64))})
        node.prepend(fixed)
        node.replace_input_with(1, fixed.outputs[0])
    elif node.op_type == "Expand" and sizes and shape == node.inputs[0].shape:
        node.op_type = "Identity"
        node.resize_inputs(1)
    elif node.op_type == "Gemm" and attributes == {"alpha": 1, "beta": 0, "transA": 0}:
        node.op_type = "MatMul"  # Its `beta` is 0, so the bias that follows could not join it.
        node.attributes.clear()
        node.resize_inputs(2)
