"""Two ranks of one thread each, beside one such rank alone. It starts torchrun itself."""

import os
import subprocess
import sys
from functools import partial

import torch
from torch import distributed

import vitpack
from benchmarks import material
from benchmarks.harness import SIGLIP, cosines, interleave, table


def block_megabytes(model: vitpack.Model) -> float:
    blocks = getattr(model._engine, "local", model._engine).towers.image().transformer.blocks
    layers = [layer for b in blocks for layer in (b.qkv, b.output, b.mlp.up, b.mlp.down)]
    return (
        sum(part.nbytes for layer in layers for part in getattr(layer, "layer", layer).memory) / 1e6
    )


def measure() -> None:
    distributed.init_process_group("gloo")
    first, images = distributed.get_rank() == 0, material.photographs(16)
    load = partial(vitpack.load, SIGLIP, device="cpu", precision="int8", towers=["image"])
    models = {
        "one rank": load(),
        "data, two ranks": load(parallel="data"),
        "tensor, two ranks": load(parallel="tensor"),
    }

    def run(name: str) -> object:
        result = models[name].embed_images(images) if first or name != "one rank" else None
        distributed.barrier()
        return result

    seconds, results = interleave({name: partial(run, name) for name in models}, 5)
    if first:
        rows = [
            [
                name,
                f"{len(images) / s:.2f}",
                f"{seconds['one rank'] / s:.2f}",
                f"{block_megabytes(models[name]):.1f}",
                f"{cosines(results[name], results['one rank']).min():.5f}",
            ]
            for name, s in seconds.items()
        ]
        header = ["Setting", "Images/s", "Ratio", "A rank's block weights, MB", "Worst cosine"]
        table("SigLIP base in int8, one thread a rank", header, rows)
    distributed.destroy_process_group()


if "RANK" in os.environ:
    # A core each, or the lone rank would decode its images on the other's.
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    torch.set_num_threads(1)
    measure()
else:
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [sys.executable, "-m", *launcher, "-m", "benchmarks.parallel"]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
