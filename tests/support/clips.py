"""Videos and PDFs, made from pictures."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "sc_threshold": "0"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "log-level=none:scenecut=0"}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "20", "b": "0"}),
    "av1": ("libsvtav1", {"preset": "12"}),
}


def write_clip(*arguments, **options):
    # As root, SVT-AV1 gives its caller real-time priority, under which PyTorch's threads hang.
    with ThreadPoolExecutor(1) as short_lived:
        return short_lived.submit(_write_clip, *arguments, **options).result()


def _write_clip(path, frames, codec="h264", rate=10, turn=0, pixel_format="yuv420p", **tags):
    """`frames` are pairs of a time in seconds and a picture. There is one key frame."""
    frames, (encoder, options) = iter(frames), ENCODERS[codec]
    with av.open(str(path), "w") as container:
        stream, count = None, 0
        for seconds, image in frames:
            count += 1
            if stream is None:
                stream = container.add_stream(encoder, rate, {"g": "9999", **options})
                (stream.width, stream.height), stream.pix_fmt = image.size, pixel_format
                stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
                for name, value in tags.items():
                    setattr(stream.codec_context, name, value)
                if turn:
                    stream.set_display_rotation(turn)
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24").reformat(
                format=pixel_format,
                dst_colorspace=tags.get("colorspace", 5),
                dst_color_range=tags.get("color_range", 1),
            )
            frame.pts, frame.time_base = round(seconds * 1000), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        # With fewer, x265 takes its decoding times from memory that it never set.
        assert codec != "hevc" or count >= 3
        container.mux(stream.encode())
    return path


def held(images, seconds=2, rate=10, start=0):
    """Each picture for so many seconds."""
    count = round(seconds * rate)
    return [
        (start + (n * count + k) / rate, image)
        for n, image in enumerate(images)
        for k in range(count)
    ]


def write_pdf(path, images):
    images[0].save(path, "PDF", save_all=True, append_images=images[1:], quality=100, subsampling=0)
    return path
