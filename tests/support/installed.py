"""What must work in an environment that vitpack was installed into."""

import json
import re
import shutil

import numpy as np

from support.commands import rows_of
from support.measures import cosines
from support.pictures import PHOTOGRAPHS
from support.serving import data_uri, serving
from vitpack.backends.cpu.library import usable_builds

PHOTOS = PHOTOGRAPHS[:3]
CORES = usable_builds()[0]
BEST_BACKEND = f"C++ core, {CORES[-1]}" if CORES else "torch"


def assert_embeds(environment, reference, *options, precision="float32"):
    store = environment.folder / "photos.store"
    shutil.rmtree(store, ignore_errors=True)
    command = "embed", *PHOTOS, "-o", store, "--precision", precision, *options
    notes = environment.run("vitpack", *command).stderr.splitlines()
    assert len(notes) <= (4 if "--ray" in options else 0), "only Ray has notes of its own"
    bound = {"float32": 0.9999, "bfloat16": 0.999, "int8": 0.995}[precision]
    assert cosines(np.stack(rows_of(store).embedding), reference).min() >= bound


def assert_works(environment, reference, backend=BEST_BACKEND):
    report = environment.run("vitpack", "info", "--device", "cpu", "--precision", "float32").stdout
    assert re.search(rf"back end +{re.escape(backend)}", report), report
    assert_embeds(environment, reference)
    found = environment.run("vitpack", "search", "photos.store", "a cat", "--json")
    assert json.loads(found.stdout)[0]["id"].endswith("chelsea.png")
    assert found.stderr == ""


def assert_serves(environment, reference):
    with serving(program=[environment.bin / "vitpack"]) as server:
        vectors = server.vectors(input=[{"image": data_uri(p.read_bytes())} for p in PHOTOS])
    assert cosines(vectors, reference).min() >= 0.9999
