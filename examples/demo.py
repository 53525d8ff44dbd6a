"""Embeds a folder of photographs, and prints the best matches for a query.

python examples/demo.py "a cat" [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import vitpack


def sample_photographs() -> list[Path]:
    import skimage

    folder = Path(skimage.__file__).parent / "data"
    return sorted([*folder.glob("*.jpg"), *folder.glob("*.png")])


def main(query: str = "a cat", folder: str = "") -> None:
    model = vitpack.load(precision="int8")
    with tempfile.TemporaryDirectory() as store:
        report = vitpack.embed_to_store(model, folder or sample_photographs(), store)
        print(f"Embedded {report.embedded} images. The best matches for {query!r}:")
        for match in vitpack.open_store(store, model=model).search(query, k=5):
            print(f"  {match.score:.3f}  {match.id}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except vitpack.VitpackError as error:
        sys.exit(f"error: {error}")
