"""A Python in which a process that runs the model on IMAGE is killed, as for a lack of memory."""

from PIL import Image

IMAGE = Image.new("RGB", (40, 40), "white")
SITE = """
import os, signal
from vitpack.engine.local import LocalEngine
from vitpack.parallel import watchdog

def run(self, task, items, real=LocalEngine.run):
    if any(item.modality == "image" and item.value.values.min() == 255 for item in items):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, task, items)

LocalEngine.run = run
watchdog.STALL_SECONDS = float(os.environ.get("STALL_SECONDS", watchdog.STALL_SECONDS))
"""
