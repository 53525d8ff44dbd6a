"""Time to a VLM's first token, from vLLM alone and with vitpack in front. It needs VLLM_PYTHON."""

import itertools
import json
import os
import sys
from collections.abc import Iterator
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


def first_token(client: httpx.Client, url: str, questions: Iterator[Any]) -> str:
    answer = client.post(f"{url}/v1/chat/completions", json=next(questions)).raise_for_status()
    return json.dumps(answer.json()["choices"][0]["message"]["content"])


def race(title: str, ways: dict[str, tuple[str, Iterator[Any]]], rounds: int) -> None:
    """Each way is a server's URL, and the questions that it gets."""
    with httpx.Client(timeout=None, trust_env=False) as client:
        runs = {name: partial(first_token, client, *way) for name, way in ways.items()}
        seconds, tokens = interleave(runs, rounds)
    alone = seconds["vLLM alone"]
    rows = [
        [name, f"{1000 * taken:.1f}", f"{alone / taken:.2f}", tokens[name]]
        for name, taken in seconds.items()
    ]
    table(title, ["Way", "Milliseconds", "Ratio", "The last answer"], rows)


def main() -> None:
    with scratch() as folder, ExitStack() as stack:
        options = "--max-model-len", "2048", *NO_CACHES, *file_connector(Path(folder))
        alone = stack.enter_context(vllm_server(SMOL, *options))
        command = [*SERVE, "-m", SMOL, "--upstream", alone, "--encoder-cache", folder, "--port"]
        proxy = f"http://127.0.0.1:{stack.enter_context(started(*command)).port}"
        new = [question(number) for number in range(1 + ROUNDS)]
        ways = {
            "vLLM alone": (alone, iter(new)),
            "vitpack auto, a new image": (proxy, iter(new)),
            "vitpack auto, that image again": (proxy, iter(new)),
        }
        race("Time to the first token, with an image", ways, ROUNDS)
        words = itertools.repeat(question(None))
        race("With no image", {"vLLM alone": (alone, words), "Relayed": (proxy, words)}, 101)


if "VLLM_PYTHON" in os.environ:
    main()
else:
    print("\nPart `chat` is skipped: VLLM_PYTHON names no Python with vLLM.", file=sys.stderr)
