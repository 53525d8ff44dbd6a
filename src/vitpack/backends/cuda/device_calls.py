"""The calls that need a real GPU. Tests without one stand in for these, and for nothing else."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


class DeviceCalls:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = torch.cuda.Stream(device)
        self._graph_memory = torch.cuda.graph_pool_handle()
        self.capability = torch.cuda.get_device_capability(device)

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device)

    def upload(self, parts: Sequence[Tensor]) -> Tensor:
        """Joined in pinned memory, and copied while the batch before is still computing."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        pinned = torch.empty(shape, dtype=parts[0].dtype, device="cpu", pin_memory=True)
        torch.cat(list(parts), out=pinned)
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._copies):
            result = pinned.to(self._device, non_blocking=True)
        computing.wait_stream(self._copies)
        result.record_stream(computing)
        return result

    def download(self, rows: Tensor) -> Iterator[Any]:
        """Starts the copy now, and waits for it when the first row is asked for."""
        pinned = rows.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event()

        def arrive() -> Iterator[Any]:
            copied.synchronize()
            yield from pinned.numpy()

        return arrive()

    def packed_attention(
        self,
        operands: tuple[Tensor, Tensor, Tensor],
        bounds: tuple[Tensor, Tensor],
        longest: tuple[int, int],
        causal: bool,
        scale: float,
    ) -> Tensor:
        """Neither kernel plans anything for a shape. FlashAttention needs Ampere."""
        if self.capability < (8, 0):
            batch_of_one = (x[None] for x in operands)
            return torch.ops.aten._efficient_attention_forward.default(
                *batch_of_one, None, *bounds, *longest, 0.0, int(causal), False, scale=scale
            )[0][0]
        # What torch.nn.attention.varlen calls; its own signature differs between releases.
        attend = torch.ops.aten._flash_attention_forward.default
        return attend(*operands, *bounds, *longest, 0.0, causal, False, scale=scale)[0]

    def capture(self, work: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        """Records `work`. Each replay overwrites the tensors that it returns."""
        work()  # compiling and planning cannot be recorded
        graph = torch.cuda.CUDAGraph()
        side = torch.cuda.Stream(self._device)
        with torch.cuda.graph(graph, self._graph_memory, side, capture_error_mode="thread_local"):
            results = work()

        def replay() -> list[Tensor]:
            graph.replay()
            return results

        return replay

    def on_default_stream(self) -> bool:
        return torch.cuda.current_stream(self._device) == torch.cuda.default_stream(self._device)
