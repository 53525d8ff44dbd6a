"""Other engines for a text encoder that pools by the mean, each from strings to unit vectors."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
import tokenizers
import torch
import transformers as hf
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

from vitpack.system.hardware import compute_threads

Feed = dict[str, np.ndarray]
Runner = Callable[[list[Feed]], list[np.ndarray]]  # from padded batches to their last states
Encoder = Callable[[list[str], int], np.ndarray]  # takes the texts and a batch size
INPUTS = ["input_ids", "attention_mask"]


class _States(torch.nn.Module):
    def __init__(self, name: str, attention: str) -> None:
        super().__init__()
        self.model = hf.AutoModel.from_pretrained(name, attn_implementation=attention)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask).last_hidden_state


def _example() -> tuple[torch.Tensor, torch.Tensor]:
    """It has padding, or the trace would leave out the mask."""
    return torch.full((2, 9), 200), torch.tensor([[1] * 9, [1] * 5 + [0] * 4])


def _encode(
    tokenizer: tokenizers.Tokenizer, pad: int, run: Runner, texts: list[str], batch_size: int
) -> np.ndarray:
    """The texts are sorted by their tokens, so that a batch has the least padding."""
    ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    feeds = []
    for start in range(0, len(ids), batch_size):
        rows = [ids[index] for index in order[start : start + batch_size]]
        mask = np.arange(len(rows[0])) < np.array([len(row) for row in rows])[:, None]
        padded = np.full(mask.shape, pad, np.int64)
        padded[mask] = np.concatenate(rows)
        feeds.append({"input_ids": padded, "attention_mask": mask.astype(np.int64)})
    sums = [
        (feed["attention_mask"][:, None].astype(np.float32) @ states)[:, 0]
        for feed, states in zip(feeds, run(feeds), strict=True)
    ]
    vectors = np.concatenate(sums)[np.argsort(order)]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _session(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = compute_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: [session.run(None, feed)[0] for feed in feeds]


def _onnx_runtime(name: str, folder: Path) -> Iterator[tuple[str, str, Runner]]:
    module, plain, fused = _States(name, "eager").eval(), folder / "plain", folder / "fused"
    axes = {key: {0: "batch", 1: "tokens"} for key in (*INPUTS, "states")}
    names = {"input_names": INPUTS, "output_names": ["states"], "dynamic_axes": axes}
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(module, _example(), plain, dynamo=False, opset_version=17, **names)
    shape = module.model.config.num_attention_heads, module.model.config.hidden_size
    optimize_model(str(plain), "bert", *shape, opt_level=0).save_model_to_file(str(fused))
    for path in (plain, fused):
        yield "ONNX Runtime float32", f"{path.name} graph", _session(path)
        narrow = path.with_suffix(".int8")
        floats = {"DefaultTensorType": 1}  # of what the fused operations give
        quantize_dynamic(path, narrow, weight_type=QuantType.QInt8, extra_options=floats)
        yield "ONNX Runtime dynamic int8", f"{path.name} graph", _session(narrow)


def _openvino(name: str) -> Iterator[tuple[str, str, Runner]]:
    attention = "eager" if hf.AutoConfig.from_pretrained(name).model_type == "mpnet" else "sdpa"
    with torch.no_grad():
        shapes = [(key, [-1, -1]) for key in INPUTS]
        module = _States(name, attention).eval()
        graph = openvino.convert_model(module, example_input=_example(), input=shapes)

    def compiled(hint: str, dtype: str) -> Any:
        settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": dtype}
        return openvino.Core().compile_model(graph, "CPU", settings)

    def keep(request: Any, place: tuple[list[Any], int]) -> None:
        results, index = place
        results[index] = request.get_output_tensor().data.copy()

    def in_turn(request: Any, feeds: list[Feed]) -> list[np.ndarray]:
        return [request.infer(feed)[0] for feed in feeds]

    def queued(queue: Any, feeds: list[Feed]) -> list[np.ndarray]:
        results: list[Any] = [None] * len(feeds)
        for index, feed in enumerate(feeds):
            queue.start_async(feed, (results, index))
        queue.wait_all()
        return results

    dtypes = {"OpenVINO float32": "f32"}
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        dtypes["OpenVINO bfloat16"] = "bf16"
    for engine, dtype in dtypes.items():
        request = compiled("LATENCY", dtype).create_infer_request()
        yield engine, "latency hint", partial(in_turn, request)
        queue = openvino.AsyncInferQueue(compiled("THROUGHPUT", dtype))
        queue.set_callback(keep)
        yield engine, "throughput hint", partial(queued, queue)


def encoders(name: str, most_tokens: int, folder: Path) -> dict[str, dict[str, Encoder]]:
    """By engine, and by its setting."""
    reference = hf.AutoTokenizer.from_pretrained(name)
    tokenizer = reference.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens)
    found: dict[str, dict[str, Encoder]] = {}
    for engine, setting, run in (*_onnx_runtime(name, folder), *_openvino(name)):
        encode = partial(_encode, tokenizer, reference.pad_token_id, run)
        found.setdefault(engine, {})[setting] = encode
    return found
