"""Whole processes: one photograph, and one search, from a cold start."""

import compileall
import statistics
import sys
from collections import defaultdict

import transformers as hf

import vitpack
from benchmarks.harness import scratch, table, whole_process
from benchmarks.material import PHOTOGRAPHS
from vitpack.spec import DEFAULT_MODEL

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
_TRANSFORMERS_QUERY = """
import sys, numpy, torch
from transformers import AutoTokenizer, SiglipTextModel
name, query, output = sys.argv[1:]
model = SiglipTextModel.from_pretrained(name, local_files_only=True)
tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
ids = tokenizer(query, padding="max_length", max_length=64, return_tensors="pt").input_ids
with torch.inference_mode():
    numpy.save(output, torch.nn.functional.normalize(model(ids).pooler_output).numpy())
"""
_VITPACK, _QUERY = [sys.executable, "-m", "vitpack"], "a cat"


def commands(output: str) -> dict[str, list[object]]:
    """Each peer comes before what is compared with it."""
    photograph, script = PHOTOGRAPHS[0], [sys.executable, "-c"]
    many = [*_VITPACK, "embed", *PHOTOGRAPHS, "--precision=int8", f"--output={output}/many"]
    return {
        "transformers, one photograph": [
            *script,
            _TRANSFORMERS_SCRIPT,
            DEFAULT_MODEL,
            photograph,
            f"{output}/image",
        ],
        "vitpack embed, one photograph": [*_VITPACK, "embed", photograph, f"--output={output}/one"],
        "vitpack embed, 12 photographs, int8": many,
        "transformers, one query": [
            *script,
            _TRANSFORMERS_QUERY,
            DEFAULT_MODEL,
            _QUERY,
            f"{output}/query",
        ],
        "vitpack search": [*_VITPACK, "search", f"{output}/many", _QUERY],
    }


compileall.compile_dir(vitpack.__path__[0], quiet=1)  # as installing does, unless in place
vitpack.load(device="cpu").classify(PHOTOGRAPHS[0], _QUERY)  # so that all is cached
hf.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
measured = defaultdict(list)
for _ in range(5):
    with scratch() as folder:
        for name, command in commands(folder).items():
            measured[name].append(whole_process(*command))
rows = []
for name, runs in measured.items():
    seconds, peak = map(statistics.median, zip(*runs, strict=True))
    if name.startswith("transformers"):
        peer = seconds, peak
    ratios = f"{seconds / peer[0]:.3f} / {peak / peer[1]:.2f}" if "12" not in name else ""
    rows.append([name, f"{seconds:.2f}", f"{peak:.0f}", ratios])
header = ["Command", "Seconds", "Peak MB", "Time / memory against transformers"]
table("Whole processes, default model", header, rows)
