"""Indexing a long video beside a PyAV and transformers loop; memory for long videos and PDFs."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import pyarrow.dataset

from benchmarks import material
from benchmarks.harness import cosines, mean_and_worst, scratch, table, whole_process
from vitpack.spec import DEFAULT_MODEL

WIDTH, HEIGHT, RATE = 1920, 1080, 30
# Kind to the peer: threads for decoding, batches, and colour conversion of sampled frames alone.
_LOOP = """
import sys, av, numpy, torch
from transformers import SiglipImageProcessorPil, SiglipVisionModel
name, path, output = sys.argv[1:]
model = SiglipVisionModel.from_pretrained(name, local_files_only=True)
processor = SiglipImageProcessorPil.from_pretrained(name, local_files_only=True)
waiting, vectors, due = [], [], 0
def embed():
    with torch.inference_mode():
        vectors.extend(model(**processor(waiting, return_tensors="pt")).pooler_output.numpy())
    waiting.clear()
with av.open(path) as container:
    container.streams.video[0].thread_type = "AUTO"
    for frame in container.decode(video=0):
        if frame.time >= due:
            waiting.append(frame.to_image())
            due += 1
        if len(waiting) == 8:
            embed()
if waiting:
    embed()
numpy.save(output, vectors)
"""


def panning(seconds: int) -> Iterator[av.VideoFrame]:
    """Another crop of a photograph each second, with the camera moving across it."""
    for photograph in material.photographs(seconds):
        wide = np.asarray(photograph.resize((WIDTH + 4 * RATE, HEIGHT)))
        planes = av.VideoFrame.from_ndarray(wide, "rgb24").reformat(
            format="yuv420p", dst_colorspace="itu709"
        )
        luma, chroma = np.split(planes.to_ndarray(), [HEIGHT])
        chroma = chroma.reshape(HEIGHT, -1)
        for left in range(0, 4 * RATE, 4):
            colour = chroma[:, left // 2 : (left + WIDTH) // 2].reshape(-1, WIDTH)
            whole = np.vstack([luma[:, left : left + WIDTH], colour])
            yield av.VideoFrame.from_ndarray(whole, "yuv420p")


def write_minute(path: Path) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast"})
        stream.width, stream.height, stream.codec_context.colorspace = WIDTH, HEIGHT, 1
        for frame in itertools.chain(panning(60), [None]):
            container.mux(stream.encode(frame))
    return path


def write_repeated(minute: Path, minutes: int, path: Path) -> Path:
    """Encoding all of it would take longer than the race. No sample is like the one before it."""
    with av.open(path, "w") as output:
        for turn in range(minutes):
            with av.open(minute) as source:
                if not turn:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    shift = round(60 * turn / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    output.mux(packet)
    return path


def write_pdf(path: Path, pages: int) -> Path:
    first, *rest = (image.resize((827, 1169)) for image in material.photographs(pages))
    first.save(path, save_all=True, append_images=rest, resolution=100)
    return path


def index(file: Path, kind: str = "video") -> tuple[float, float, np.ndarray]:
    with scratch() as folder:
        command = [sys.executable, "-m", "vitpack", "embed", file, f"--output={folder}/store"]
        seconds, peak = whole_process(*command, f"--include={kind}", "--precision=int8")
        rows = pyarrow.dataset.dataset(f"{folder}/store").to_table()
    return seconds, peak, np.stack(rows["embedding"].to_numpy())


def loop(file: Path) -> tuple[float, float, np.ndarray]:
    output = file.with_suffix(".npy")
    return *whole_process(sys.executable, "-c", _LOOP, DEFAULT_MODEL, file, output), np.load(output)


def main(rounds: int = 3) -> None:
    with scratch() as scratch_folder:
        folder = Path(scratch_folder)
        minute = write_minute(folder / "1.mp4")
        long = write_repeated(minute, 10, folder / "10.mp4")
        sides = {"PyAV and transformers": loop, "vitpack": index}
        turns = [{name: side(long) for name, side in sides.items()} for _ in range(rounds)]
        measured = {
            name: (*np.median([turn[name][:2] for turn in turns], axis=0), turns[0][name][2])
            for name in sides
        }
        (peer_seconds, _, exact), (seconds, _, vectors) = measured.values()
        measured["vitpack, one minute"] = index(minute)
        for pages in (30, 300):
            measured[f"vitpack, {pages} pages"] = index(write_pdf(folder / "a.pdf", pages), "pdf")
        megabits = 8e-6 * minute.stat().st_size / 60
    rows = [[name, len(v), f"{s:.1f}", f"{peak:.0f}"] for name, (s, peak, v) in measured.items()]
    title = f"Ten minutes of 1080p H.264 at {megabits:.1f} Mbit/s, and PDFs, in int8"
    table(title, ["Whole process", "Rows", "Seconds", "Peak MB"], rows)
    agreement = mean_and_worst(cosines(vectors, exact))
    print(f"\nRatio: {peer_seconds / seconds:.2f}. Cosine, mean / worst: {agreement}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
