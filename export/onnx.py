"""Tracing a graph to ONNX, with standard operators."""

import logging
import warnings
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

from flyvla.export.external_data import ExternalDataWriter
from flyvla.policy.graphs import InferenceGraph
from flyvla.runtime.backend import NamedTensors

OPSET = 18


def export_graph(graph: InferenceGraph, example_inputs: NamedTensors, path: Path, writer: ExternalDataWriter) -> None:
    """Trace `graph` on `example_inputs`, and save it to `path`. `writer` stores its weights."""
    # Clone, because the tracer merges two inputs that are the same tensor, as repeated frames are.
    inputs = tuple(
        torch.asarray(example_inputs[name]).clone(memory_format=torch.contiguous_format) for name in graph.input_names
    )
    dynamic_length = torch.export.Dim.DYNAMIC
    dynamic_shapes = tuple(
        {graph.dynamic_axes[name]: dynamic_length} if name in graph.dynamic_axes else None for name in graph.input_names
    )
    # The exporter warns about each missing torchvision operator, although none is used.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(
            graph,
            inputs,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=(dynamic_shapes,) if graph.dynamic_axes else None,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _simplify_model(program.model)
    writer.store_weights(program.model)
    ir.save(program.model, path)


def _simplify_model(model: ir.Model) -> None:
    """Run the exporter's optimizer, except for rewriting: it takes minutes on a real trunk, and runtimes repeat it."""
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        # Each node would otherwise carry a stack trace, with the paths of this machine.
        passes.ClearMetadataAndDocStringPass(),
    )(model)
