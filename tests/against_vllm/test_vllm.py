"""Through `--upstream`, a real vLLM says the same as it does alone."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest
import small_models
from PIL import Image
from support.guides import follow
from support.pictures import PHOTOGRAPHS, encode
from support.serving import chat_about, serving
from vllm_server import NO_CACHES, file_connector, vllm_server

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OPTIONS = "--max-model-len", "2048", *NO_CACHES


def photo(number, size, **options):
    image = Image.open(PHOTOGRAPHS[number]).convert("RGB").resize(size)
    return encode(Image.frombytes("RGB", size, image.tobytes()), **options)


CAT, CUP, ROCKET = photo(2, (640, 150)), photo(3, (130, 600)), photo(7, (500, 240))
TURNED = photo(0, (600, 140), kind="JPEG", orientation=6)


@pytest.fixture(scope="module", params=[SMOL, *small_models.MAKERS])
def pair(request, tmp_path_factory):
    if "VLLM_PYTHON" not in os.environ:
        pytest.fail("set VLLM_PYTHON to the Python in which vLLM is installed", pytrace=False)
    folder = tmp_path_factory.mktemp("vllm")
    if (model := request.param) == SMOL:
        theirs, ours = file_connector(folder), ["--encoder-cache", folder]
    else:
        model, theirs, ours = str(small_models.save(model, folder)), ["--enable-mm-embeds"], []
    with ExitStack() as stack:
        url = stack.enter_context(vllm_server(model, *OPTIONS, *theirs))
        proxy = stack.enter_context(serving("-m", model, "--upstream", url, *ours))
        yield SimpleNamespace(model=model, alone=url, proxy=proxy.url, folder=folder)


def ask(pair, url, *images, stream=False, tokens=10):
    """The tokens that it says, and the count of the prompt's."""
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0).chat.completions.create
    fields = {"model": pair.model, "messages": chat_about(*images), "temperature": 0}
    fields |= {"max_tokens": tokens, "extra_body": {"return_token_ids": True}}
    if not stream:
        answer = create(**fields)
        choice = answer.choices[0]
        return choice.message.content, choice.token_ids, answer.usage.prompt_tokens
    *chunks, last = create(**fields, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    ids = [token for each in choices for token in getattr(each, "token_ids", None) or ()]
    return "".join(each.delta.content or "" for each in choices), ids, last.usage.prompt_tokens


@pytest.mark.parametrize("images", [[], [CAT, CUP], [TURNED]], ids=["none", "two", "turned"])
def test_the_same_words(pair, images):
    found = [ask(pair, pair.proxy, *images, stream=stream) for stream in (False, True)]
    assert found[0][1] and found == [ask(pair, pair.alone, *images)] * 2


def test_two_clients_with_different_sizes_at_once(pair):
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda image: ask(pair, pair.proxy, image), [CUP, ROCKET]))
    assert found == [ask(pair, pair.alone, image) for image in (CUP, ROCKET)]
    assert found[0][1] != found[1][1]


def test_vllm_reads_the_file(pair):
    """With a cat's features in the rocket's file, it sees the cat."""
    if pair.model != SMOL:
        pytest.skip("its features travel in the request, which has no image to fall back on")
    files = []
    for image in (cat := photo(2, (610, 150)), rocket := photo(7, (610, 150))):
        before = set(pair.folder.glob("*/*.safetensors"))
        with pytest.raises(openai.BadRequestError):  # the file is written, and never loaded
            ask(pair, pair.proxy, image, tokens=10**6)
        files += set(pair.folder.glob("*/*.safetensors")) - before
    shutil.copy(*files)
    assert (
        ask(pair, pair.proxy, rocket) == ask(pair, pair.alone, cat) != ask(pair, pair.alone, rocket)
    )


def test_the_guide(tmp_path, monkeypatch):
    def start(words):
        return vllm_server(words[words.index("--model") + 1], *OPTIONS, *words[-2:])

    monkeypatch.chdir(tmp_path)
    assert "cat" in follow("vlm", start).lower()
    assert len(list(tmp_path.glob("features/*/*.safetensors"))) == 1
