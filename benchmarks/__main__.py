"""Runs the named benchmarks, each in a process of its own, and prints Markdown."""

import os
import subprocess
import sys

from benchmarks.harness import machine

QUIET = {
    "CI": "true",  # stops OpenVINO's telemetry
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}

print(machine(), flush=True)
for entry in sys.argv[1:]:
    name, *arguments = entry.split(":")
    command = [sys.executable, "-W", "ignore", "-m", f"benchmarks.{name}", *arguments]
    subprocess.run(command, env=os.environ | QUIET, check=True)
