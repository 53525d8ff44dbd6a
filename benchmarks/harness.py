"""Timing and reporting that all benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.report import markdown
from vitpack.backends import choose_backend
from vitpack.backends.cpu import abi
from vitpack.system import hardware

SIGLIP = "google/siglip-base-patch16-224"
CLIP = "timm/vit_base_patch32_clip_224.openai"
RESULTS = Path("build/bench")

# A child inherits its parent's peak memory, so a small process in between starts the command.
_WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def core_build() -> str:
    return choose_backend("cpu", "int8").backend.name.split()[-1]


def peak(precision: str) -> float:
    """The operations a second of the build's multiply-add instructions alone."""
    core = choose_backend("cpu", "int8").backend.core
    return core.peak(abi.PRECISIONS[precision], hardware.compute_threads())


def processor() -> str:
    """A virtual machine hides the model's number, so the core's build tells the generation."""
    name = os.environ.get("PROCESSOR", f"{hardware.processor_name()}, `{core_build()}`")
    threads = hardware.compute_threads()
    return name if threads == 2 else f"{name}, {threads} cores"


def commit() -> str:
    """The last that changed the product. A plus sign means that there are changes since."""
    last = subprocess.check_output(["git", "log", "-1", "--format=%h", "src"], text=True).strip()
    has_changes = subprocess.check_output(["git", "status", "--porcelain", "src"])
    return f"{last}+" if has_changes else last


def machine() -> str:
    core = choose_backend("cpu", "int8").backend.name
    threads = hardware.compute_threads()
    return f"{hardware.processor_name()}, {threads} threads, {core}, PyTorch {torch.__version__}"


def rounds_of(usual: int) -> int:
    return min(usual, int(os.environ.get("ROUNDS", usual)))  # for a slow machine


def interleave(
    runs: Mapping[str, Callable[[], Any]], rounds: int, warm_up: bool = True, pause: float = 0.1
) -> tuple[dict[str, float], dict[str, Any]]:
    """Each contender's median seconds, and its last result."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    results = {}
    for _ in range(rounds_of(rounds) + warm_up):
        for name, run in runs.items():
            time.sleep(pause)  # the last contender's threads stop spinning
            start = time.perf_counter()
            results[name] = run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}, results


def block_operations(config: Any, tokens: int, gated: bool = False) -> int:
    """For one item, as the reference computes its blocks."""
    width, mlp = config.hidden_size, (2 + gated) * config.intermediate_size
    return 2 * tokens * width * (4 * width + mlp + 2 * tokens) * config.num_hidden_layers


def whole_process(*command: object) -> tuple[float, float]:
    """Wall seconds and peak resident megabytes."""
    output = subprocess.check_output([sys.executable, "-c", _WATCHER, *map(str, command)])
    seconds, peak = map(float, output.split())
    return seconds, peak / 1e6


def installed(commit: str) -> Path:
    if not (target := RESULTS.resolve() / commit).exists():
        source = f"git+{Path.cwd().as_uri()}@{commit}"
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps"]
        subprocess.run([*install, "--target", target, source], check=True)
    return target


def scratch() -> tempfile.TemporaryDirectory[str]:
    RESULTS.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=RESULTS.resolve())


def cosines(ours: Any, reference: Any) -> torch.Tensor:
    a, b = (torch.as_tensor(side).cpu().double() for side in (ours, reference))
    return torch.cosine_similarity(a, b[: len(a)], dim=-1)


def mean_and_worst(values: torch.Tensor) -> str:
    return f"{values.mean():.5f} / {values.min():.5f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints it, and hands it to the process that runs the parts."""
    lines = [list(map(str, line)) for line in (header, *rows)]
    print(f"\n### {title}\n\n{markdown(lines)}", end="", flush=True)
    if "BENCH_TABLES" in os.environ:
        with Path(os.environ["BENCH_TABLES"]).open("a") as file:
            print(json.dumps([title, lines]), file=file)


def race_transformers(
    title: str, runs: Mapping[str, Callable[[], Any]], rounds: int, warm_up: bool = True
) -> None:
    """The first run gives the exact rows. Times are set against transformers' fastest."""
    seconds, results = interleave(runs, rounds, warm_up)
    exact = next(iter(results.values()))
    best = min(taken for name, taken in seconds.items() if "transformers" in name)
    rows = [
        [name, f"{taken:.3f}", f"{best / taken:.2f}", mean_and_worst(cosines(results[name], exact))]
        for name, taken in seconds.items()
    ]
    header = ["Engine", "Seconds", "Against transformers' best", "Cosine, mean / worst"]
    table(f"{title}, {len(exact)} rows", header, rows)
