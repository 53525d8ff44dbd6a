"""The other engines, each as a function that embeds one batch."""

import contextlib
import copy
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import scratch
from vitpack.system.hardware import compute_threads

Run = Callable[[], Any]


def transformers(module: torch.nn.Module, inputs: Tensor, dtype: torch.dtype) -> Run:
    module = module if dtype == torch.float32 else copy.deepcopy(module).to(dtype)
    inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs
    return torch.inference_mode()(lambda: module(inputs).float())


def onnx_runtime(module: torch.nn.Module, inputs: Tensor) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = compute_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    with scratch() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = f"{folder}/model.onnx"
        torch.onnx.export(module, (inputs,), path, input_names=["x"], external_data=False)
        session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"x": inputs.numpy()})[0]


def openvino_graph(module: torch.nn.Module, example: Tensor) -> Any:
    import openvino

    with torch.no_grad():
        return openvino.convert_model(module, example_input=example, input=[-1, *example.shape[1:]])


def calibrated_int8(graph: Any, examples: Tensor) -> Any:
    import nncf

    samples = nncf.Dataset([example[None].numpy() for example in examples])
    with contextlib.redirect_stdout(io.StringIO()):
        return nncf.quantize(
            graph, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(examples)
        )


def openvino(graph: Any, inputs: Tensor, label: str = "") -> dict[str, Run]:
    """One request for the batch, and four asynchronous ones: which is best depends on the work.

    OpenVINO computes in bfloat16 where the processor can. The names say what it chose.
    """
    import openvino as ov

    def compiled(hint: str, requests: int) -> tuple[str, Run]:
        parts = [part.numpy() for part in inputs.chunk(requests)]
        static = graph.clone()
        static.reshape(list(parts[0].shape))
        model = ov.Core().compile_model(static, "CPU", {"PERFORMANCE_HINT": hint})
        pool = [model.create_infer_request() for _ in parts]

        def run() -> Any:
            for request, part in zip(pool, parts, strict=True):
                request.start_async([part])
            for request in pool:
                request.wait()
            return np.concatenate([request.get_output_tensor().data for request in pool])

        chosen = model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        precision = label or {"f32": "float32", "bf16": "bfloat16"}.get(chosen, chosen)
        return f"OpenVINO {precision}, {hint.lower()} hint", run

    settings = [("LATENCY", 1), ("THROUGHPUT", 4)] if len(inputs) > 1 else [("LATENCY", 1)]
    return dict(compiled(*setting) for setting in settings)
