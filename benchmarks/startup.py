"""Whole processes: one photograph from a cold start, and the memory of an image job."""

import statistics
import sys
from collections import defaultdict

import vitpack
from benchmarks.harness import SIGLIP, interleave, scratch, table, whole_process
from benchmarks.material import PHOTOGRAPHS

# Kind to the peer: the image tower alone, and no look at the network.
_TRANSFORMERS_SCRIPT = """
import sys, numpy, torch
from PIL import Image
from transformers import SiglipImageProcessorPil, SiglipVisionModel
name, path, output = sys.argv[1:]
model = SiglipVisionModel.from_pretrained(name, local_files_only=True)
processor = SiglipImageProcessorPil.from_pretrained(name, local_files_only=True)
with torch.inference_mode():
    vector = model(**processor(Image.open(path), return_tensors="pt")).pooler_output
numpy.save(output, torch.nn.functional.normalize(vector).numpy())
"""


def commands(output: str) -> dict[str, list[object]]:
    embed = [sys.executable, "-m", "vitpack", "embed", "--model", SIGLIP, "--device", "cpu"]
    peer = [sys.executable, "-c", _TRANSFORMERS_SCRIPT, SIGLIP, PHOTOGRAPHS[0], f"{output}/peer"]
    jobs = {
        f"vitpack embed, 12 photographs, {precision}": [
            *embed,
            *PHOTOGRAPHS,
            f"--precision={precision}",
            f"--output={output}/{precision}",
        ]
        for precision in ("bfloat16", "int8")
    }
    one = [*embed, PHOTOGRAPHS[0], f"--output={output}/one"]
    return {
        "transformers script, one photograph": peer,
        "vitpack embed, one photograph": one,
        **jobs,
    }


loads = {
    precision: lambda p=precision: vitpack.load(SIGLIP, device="cpu", precision=p, towers=["image"])
    for precision in ("bfloat16", "int8")
}
rows = [[name, f"{seconds:.2f}"] for name, seconds in interleave(loads, 3)[0].items()]
table("Loading the image tower", ["Precision", "Seconds"], rows)

measured = defaultdict(list)
for _ in range(3):
    with scratch() as folder:
        for name, command in commands(folder).items():
            measured[name].append(whole_process(*command))
medians = {name: map(statistics.median, zip(*runs, strict=True)) for name, runs in measured.items()}
rows = [[name, f"{seconds:.1f}", f"{peak:.0f}"] for name, (seconds, peak) in medians.items()]
table("Whole processes", ["Command", "Seconds", "Peak MB"], rows)
