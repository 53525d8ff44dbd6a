"""Time to a VLM's first token, from vLLM alone and with vitpack in front. It needs VLLM_PYTHON."""

import itertools
import json
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks import material
from benchmarks.harness import interleave, scratch, table
from benchmarks.serving import SERVE, image_part, started
from tools.vllm_server import NO_CACHES, file_connector, vllm_server

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROUNDS = 3


def question(number: int | None) -> dict[str, Any]:
    """About that photograph, which makes 13 tiles; or about none."""
    content: list[Any] = [{"type": "text", "text": "What is this?"}]
    if number is not None:
        photograph = material.photographs(number + 1)[-1].resize((640, 400))
        content.insert(0, image_part(photograph, "JPEG"))
    messages = [{"role": "user", "content": content}]
    return {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 1}


def first_token(client: httpx.Client, questions: Any) -> str:
    answer = client.post("/v1/chat/completions", json=next(questions)).raise_for_status()
    return json.dumps(answer.json()["choices"][0]["message"]["content"])


def race(title: str, clients: dict[str, httpx.Client], asked: dict[str, Any], rounds: int) -> None:
    runs = {name: partial(first_token, client, asked[name]) for name, client in clients.items()}
    seconds, tokens = interleave(runs, rounds)
    alone = seconds["vLLM alone"]
    rows = [
        [name, f"{1000 * taken:.1f}", f"{alone / taken:.2f}", tokens[name]]
        for name, taken in seconds.items()
    ]
    table(title, ["Way", "Milliseconds", "Ratio", "The last answer"], rows)


def main() -> None:
    with scratch() as folder, ExitStack() as stack:
        cache = Path(folder)
        options = "--max-model-len", "2048", *NO_CACHES, *file_connector(cache)
        urls = {"vLLM alone": stack.enter_context(vllm_server(SMOL, *options))}
        proxy = [*SERVE, "-m", SMOL, "--upstream", urls["vLLM alone"], f"--encoder-cache={cache}"]
        connect = partial(httpx.Client, timeout=None, trust_env=False)
        new = [question(number) for number in range(2 * (1 + ROUNDS))]
        # Two servers cannot share a folder, so each precision has a race of its own.
        for precision, own in (("auto", new[::2]), ("int8", new[1::2])):
            with started(*proxy, f"--precision={precision}", "--port") as server:
                ways = urls | {f"vitpack {precision}": f"http://127.0.0.1:{server.port}"}
                clients = {name: connect(base_url=url) for name, url in ways.items()}
                race("A new image", clients, {name: iter(own) for name in ways}, ROUNDS)
                if precision == "auto":
                    again = {name: itertools.repeat(own[0]) for name in ways}
                    race("The same image again", clients, again, ROUNDS)
                    words = {name: itertools.repeat(question(None)) for name in ways}
                    race("No image", clients, words, 101)


if "VLLM_PYTHON" in os.environ:
    main()
else:
    print("\nPart `chat` is skipped: VLLM_PYTHON names no Python with vLLM.", file=sys.stderr)
