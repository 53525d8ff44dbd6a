"""A program that imports every module of vitpack, and prints the global settings that changed."""

import ast
import csv
import gc
import logging
import mimetypes
import multiprocessing
import os
import signal
import socket
import sys
import threading
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow
import torch
from PIL import Image, ImageFile


def settings():
    return {
        "warnings": (list(warnings.filters), warnings.showwarning),
        "csv": (csv.field_size_limit(), csv.list_dialects()),
        "environment": (dict(os.environ), Path.cwd()),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "sys": (list(sys.path), sys.excepthook, sys.getrecursionlimit(), sys.getswitchinterval()),
        "threads": (threading.active_count(), threading.excepthook),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "sockets": socket.getdefaulttimeout(),
        "media types": dict(mimetypes.types_map),
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, dict(Image.OPEN)),
        "NumPy": (np.geterr(), np.get_printoptions()),
        "pyarrow": (pyarrow.cpu_count(), pyarrow.io_thread_count()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "torch products": torch.get_float32_matmul_precision(),
    }


def import_dependencies(path):
    """What other packages do on import is not vitpack's doing. False if an extra is missing."""
    for statement in ast.parse(path.read_text()).body:
        for node in statement.body if isinstance(statement, ast.Try) else [statement]:
            if isinstance(node, ast.Import | ast.ImportFrom):
                code = ast.unparse(node)
                try:
                    if not code.split()[1].startswith("vitpack"):
                        exec(code, {})
                except ImportError:
                    return False
    return True


def main():
    package = Path(find_spec("vitpack").origin).parent
    paths = [path for path in sorted(package.rglob("*.py")) if import_dependencies(path)]
    assert "vitpack" not in sys.modules
    before = settings()
    for path in paths:
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        try:
            import_module(name.removesuffix(".__init__"))
        except ModuleNotFoundError as error:  # an extra that it needs through another module
            if error.name.startswith("vitpack"):
                raise
        after = settings()
        for changed in (key for key in before if before[key] != after[key]):
            print(f"{name} changed {changed}")
        before = after
    assert "vitpack.inputs.images.orientation" in sys.modules


if __name__ == "__main__":
    main()
