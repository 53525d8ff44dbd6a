"""`vitpack`, but a process that runs the model on IMAGE is killed, as for a lack of memory."""

import os
import signal
import sys

from PIL import Image

IMAGE = Image.new("RGB", (40, 40), "white")
COMMAND = [sys.executable, "-P", __file__]

if __name__ == "__mp_main__":  # a replica, which imports its parent's script
    from vitpack.engine.local import LocalEngine

    def run(self, task, items, real=LocalEngine.run):
        if any(hasattr(item.value, "grid") and item.value.values.min() == 255 for item in items):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, task, items)

    LocalEngine.run = run

if __name__ == "__main__":
    from vitpack.cli import main

    main()
