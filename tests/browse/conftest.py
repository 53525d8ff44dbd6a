from types import SimpleNamespace

import pytest
from support.browsing import browsing
from support.pictures import fill_folder, picture

import vitpack


@pytest.fixture(scope="session")
def model(zoo):
    return vitpack.load(zoo("clip").path, precision="float32")


@pytest.fixture(scope="session")
def photos(model, tmp_path_factory):
    """A served store of 134 captioned files, of which two are alike and one is gone."""
    top = tmp_path_factory.mktemp("photos")
    paths = [*fill_folder(top / "many", 130), *fill_folder(top / "few", 1, 200)]
    hostile, copy, gone = (top / "few" / name for name in ("<img onerror=alert(1) src=x>.jpg", "copy.png", "gone.png"))  # fmt: skip
    picture(seed=201).save(hostile)
    picture(seed=200).save(copy, compress_level=0)
    picture(seed=202).save(gone)
    paths += [hostile, copy, gone]
    caption = "<script>alert(2)</script>"
    (top / "list.csv").write_text("path,title\n" + "".join(f"{p},{caption}\n" for p in paths))
    vitpack.embed_to_store(model, top / "list.csv", top / "store", keep_columns=["title"])
    gone.unlink()
    with browsing(top / "store", model) as (address, _):
        yield SimpleNamespace(
            address=address,
            top=top,
            store=top / "store",
            paths=sorted(map(str, paths)),
            hostile=hostile,
            copy=copy,
            gone=gone,
            caption=caption,
        )
