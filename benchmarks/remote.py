"""Jobs whose images lie behind a slow connection: in a bucket, or at web addresses."""

import io
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from PIL import Image

import vitpack
from benchmarks import material
from benchmarks.harness import interleave, scratch, table

DELAY, IMAGES = 0.05, 1000
_file = io.BytesIO()
Image.radial_gradient("L").resize((64, 64)).save(_file, "JPEG")
JPEG = _file.getvalue()
LISTING = "<ListBucketResult><KeyCount>1</KeyCount>{}</ListBucketResult>".format(
    "".join(
        f"<Contents><Key>photos/{n:04d}.jpg</Key><Size>{len(JPEG)}</Size>"
        "<LastModified>2025-01-01T00:00:00.000Z</LastModified></Contents>"
        for n in range(IMAGES)
    )
).encode()


class SlowBucket(BaseHTTPRequestHandler):
    """As much of S3 as a job asks for. Every answer comes late."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        time.sleep(DELAY)
        content = JPEG if self.path.endswith(".jpg") else LISTING if "?" in self.path else b""
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Last-Modified", "Wed, 01 Jan 2025 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def slow_bucket() -> Iterator[str]:
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowBucket) as server:
        child = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        child.start()
        host = f"127.0.0.1:{server.server_port}"
        os.environ.update(AWS_ENDPOINT_URL=f"http://{host}", AWS_EC2_METADATA_DISABLED="true")
        os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none")
        try:
            yield host
        finally:
            child.kill()


def main(folder: Path, host: str) -> None:
    material.random_tower("tiny").save_pretrained(folder / "tiny")
    model = vitpack.load(folder / "tiny", device="cpu")
    (folder / "list.txt").write_text("".join(f"http://{host}/{n}.jpg\n" for n in range(IMAGES)))

    def job(inputs: Path | str) -> None:
        report = vitpack.embed_to_store(model, inputs, mkdtemp(dir=folder), allow_hosts=[host])
        assert report.embedded == IMAGES, report

    runs = {
        "A folder in a bucket": partial(job, "s3://bucket/photos?region=us-east-1"),
        "A list of web addresses": partial(job, folder / "list.txt"),
    }
    rows = [
        [name, f"{IMAGES / seconds:.0f}", f"{IMAGES * DELAY / seconds:.1f}"]
        for name, seconds in interleave(runs, 3)[0].items()
    ]
    table("With 50 ms added to each request", ["Input", "Images/s", "Times one at a time"], rows)


if __name__ == "__main__":
    with slow_bucket() as address, scratch() as temporary:
        main(Path(temporary), address)
