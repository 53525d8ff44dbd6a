"""The server under load, with its cache off and every image different."""

import asyncio
import base64
import io
import itertools
import json
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

import httpx
import numpy as np

import vitpack
from benchmarks import material
from benchmarks.harness import SIGLIP, cosines, interleave, table
from benchmarks.serving import SERVE, Server, post, started

CLIENTS = 32
_SERIAL = itertools.count()


def jpegs(count: int, size: tuple[int, int]) -> list[bytes]:
    buffers = [io.BytesIO() for _ in range(count)]
    for image, buffer in zip(material.photographs(count), buffers, strict=True):
        image.resize(size).save(buffer, "JPEG")
    return [buffer.getvalue() for buffer in buffers]


def body(images: list[bytes]) -> bytes:
    """Bytes after a JPEG's end make it unique, so that no request can share another's work."""
    marked = (base64.b64encode(image + b"%d" % next(_SERIAL)).decode() for image in images)
    return json.dumps(
        {"modality": "image", "input": [f"data:image/jpeg;base64,{m}" for m in marked]}
    ).encode()


def client_for(server: Server) -> httpx.AsyncClient:
    limits, headers = httpx.Limits(max_connections=None), {"Content-Type": "application/json"}
    url = f"http://127.0.0.1:{server.port}"
    return httpx.AsyncClient(base_url=url, timeout=None, limits=limits, headers=headers)


async def metric(client: httpx.AsyncClient, name: str) -> float:
    lines = (await client.get("/metrics")).text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def percentiles(seconds: list[float]) -> list[str]:
    return [f"{value:.2f}" for value in np.percentile(seconds, [50, 99])]


def throughput(servers: dict[str, Server], images: list[bytes]) -> float:
    latencies: dict[str, list[float]] = {name: [] for name in servers}

    async def wave(name: str, images: list[bytes] = images) -> list[list[float]]:
        answers = await asyncio.gather(*(post(servers[name], body([image])) for image in images))
        latencies[name] += [answer.seconds for answer in answers]
        return [json.loads(answer.content)["data"][0]["embedding"] for answer in answers]

    model = vitpack.load(SIGLIP, device="cpu", towers=["image"])
    for name in servers:
        asyncio.run(wave(name, images[:2]))
        latencies[name].clear()
    runs = {name: lambda name=name: asyncio.run(wave(name)) for name in servers}
    seconds, results = interleave(
        {"the library": partial(model.embed_images, images)} | runs, 3, False
    )
    rows = [
        [name, f"{len(images) / s:.2f}", f"{seconds['the library'] / s:.2f}"]
        + (percentiles(latencies[name]) if name in servers else ["", ""])
        + [f"{cosines(results[name], results['the library']).min():.4f}"]
        for name, s in seconds.items()
    ]
    header = [
        "Engine",
        "Images/s",
        "Against the library",
        "Median s",
        "99th percentile s",
        "Worst cosine",
    ]
    table(f"{CLIENTS} clients, one image each", header, rows)
    return len(images) / seconds["vitpack serve"]


async def texts_beside_a_large_request(server: Server) -> None:
    """Over the first hundred queries; then the large request is dropped."""
    async with client_for(server) as client:
        large = asyncio.ensure_future(post(server, body(jpegs(10, (224, 224)) * 100)))
        await asyncio.sleep(1)

        async def mean_batch_seconds() -> float:
            names = ("vitpack_batch_seconds_sum", "vitpack_batch_seconds_count")
            before = [await metric(client, name) for name in names]
            await asyncio.sleep(8)
            total, count = [await metric(client, n) - b for n, b in zip(names, before, strict=True)]
            return total / count

        async def ask(delay: float, text: str) -> float:
            await asyncio.sleep(delay)
            return (await post(server, json.dumps({"input": text}).encode())).seconds

        batch = await mean_batch_seconds()
        delays = np.arange(100) * batch * 0.61  # out of step with the batches
        seconds = await asyncio.gather(*map(ask, delays, material.captions(100)))
        assert not large.done()
        large.cancel()
    row = [f"{batch:.2f}", *percentiles(seconds), f"{np.percentile(seconds, 99) / batch:.2f}"]
    table(
        "Texts during a 1,000-image request",
        ["Batch s", "Median s", "99th percentile s", "In batch times"],
        [row],
    )


async def overload(server: Server, images: list[bytes], capacity: float) -> None:
    async def status_of(content: bytes) -> int:
        return (await client.post("/v1/embeddings", content=content)).status_code

    async with client_for(server) as client:
        start, requests, memory = time.perf_counter(), [], []
        for number in range(round(120 * 10 * capacity)):
            await asyncio.sleep(start + number / (10 * capacity) - time.perf_counter())
            requests.append(asyncio.ensure_future(status_of(body([images[number % len(images)]]))))
            if time.perf_counter() - start > 30 * (len(memory) + 1) - 1:
                memory.append(await metric(client, "process_resident_memory_bytes") / 1e6)
        end = time.perf_counter()
        await asyncio.sleep(1)  # as Retry-After says
        answer = await post(server, json.dumps({"input": "a cat"}).encode())
        statuses = Counter(await asyncio.gather(*requests))
    row = [
        dict(statuses),
        ", ".join(f"{m:.0f}" for m in memory),
        f"{answer.status} in {answer.seconds:.2f} s",
    ]
    header = ["Statuses", "MB every 30 s", "A text 1 s after", "Queue empty after s"]
    table(
        "Ten times capacity for two minutes", header, [[*row, f"{time.perf_counter() - end:.0f}"]]
    )


photographs = jpegs(CLIENTS, (640, 480))
infinity = [".venv-infinity/bin/infinity_emb", "v2", "--model-id", SIGLIP, "--device=cpu"]
infinity += ["--dtype=float32", "--no-bettertransformer", "--no-model-warmup", "--batch-size=8"]
os.environ["DO_NOT_TRACK"] = "1"  # Infinity's telemetry
parts = sys.argv[1:] or ["clients", "fairness", "overload"]
with started(*SERVE, "-m", SIGLIP, "--port") as ours:
    with ExitStack() as stack:
        servers = {"vitpack serve": ours}
        if "clients" in parts:
            flags = "--host=127.0.0.1", "--url-prefix=/v1", "--port"
            servers["Infinity"] = stack.enter_context(started(*infinity, *flags))
        rate = throughput(servers, photographs)
    if "fairness" in parts:
        asyncio.run(texts_beside_a_large_request(ours))
    if "overload" in parts:
        asyncio.run(overload(ours, photographs, rate))
