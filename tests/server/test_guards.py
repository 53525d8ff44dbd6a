"""Keys, limits, fetching and stopping. Every address here is a server that the test started."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
from support.commands import vitpack_command
from support.measures import assert_close
from support.pictures import encode, picture
from support.serving import data_uri, open_request, serving, wait_until

import vitpack
from vitpack.server.gate import Gate
from vitpack.server.metrics import Metrics
from vitpack.server.recording import Recorder
from vitpack.server.settings import Settings
from vitpack.sources.web import is_public

KEY = {"Authorization": "Bearer secret"}


@contextmanager
def image_host():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            kind, _, rest = self.path[1:].partition("/")
            self.send_response({"to": 302, "loop": 302, "absent": 404}.get(kind, 200))
            self.send_header("Location", rest if kind == "to" else "/loop")
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(encode(picture()))
                while kind in ("endless", "slow"):
                    self.wfile.write(b"x" * (100_000 if kind == "endless" else 1))
                    time.sleep(0.01)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.asked, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with image_host() as allowed, image_host() as other:
        yield allowed, other


@pytest.fixture(scope="module")
def server(zoo, hosts):
    limits = [
        "--max-body-mb",
        8,
        "--max-queue",
        3,
        "--max-fetch-mb",
        0.3,
        "--fetch-seconds",
        2,
        "--cache-mb",
        0,
    ]
    allowed = ["--allow-host", "*", "--allow-host", f"127.0.0.1:{hosts[0].server_port}"]
    variables = {
        "VITPACK_API_KEY": "secret",
        "VITPACK_MODEL": str(zoo("siglip").path),
        "VITPACK_ACCEPT_TOKEN_IDS": "1",
    }
    with serving(
        *limits, *allowed, "--max-megapixels", 1, "--max-answer-mb", 3, headers=KEY, **variables
    ) as server:
        yield server
        assert "Traceback" not in "".join(server.log)


@pytest.fixture(scope="module")
def library(zoo):
    return vitpack.load(zoo("siglip").path, precision="float32")


@pytest.mark.parametrize(
    "path", ["/v1/models", "/metrics", "/docs", "/openapi.json", "/v1/embeddings", "/health/"]
)
def test_the_key_guards_all_but_health(server, path):
    assert server.url.startswith("http://127.0.0.1:")
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "secret"}):
        assert httpx.get(server.url + path, headers=headers).status_code == 401
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert server.http.get(path).status_code != 401


def test_token_ids_when_accepted(server, library, zoo):
    ids = zoo("siglip").tokenizer("a cat").input_ids
    assert_close(
        np.array(server.vectors(input=ids) + server.vectors(input=[ids])),
        library.embed_texts(["a cat"] * 2),
    )
    texts = ["a cat", "the quick brown fox"]
    for padding in (False, "longest"):
        rows = zoo("siglip").tokenizer(texts, padding=padding).input_ids
        vectors = server.vectors(input=rows, normalize=False)
        assert_close(np.array(vectors), zoo("siglip").text_vectors(texts))
    assert server.post(input=[10**6]).status_code == server.post(input=[10**30]).status_code == 400


def test_the_limits_of_body_and_pixels(server):
    for content in (b" " * 8_000_001, iter([b" " * 1_000_000] * 9)):
        assert server.http.post("/v1/embeddings", content=content).status_code == 413
    large = data_uri(picture(1, 1).resize((1001, 1000)))
    assert "over the limit of 1 megapixels" in server.post(input=large, modality="image").text


def test_the_limit_of_an_answer(server):
    response = server.post("/v1/features", images=[data_uri(picture(1, 1))] * 100, layers="all")
    assert response.status_code == 400 and "over 3 MB" in response.text


def test_an_allowed_url_is_fetched(server, hosts, library):
    url = hosts[0].url
    vectors = server.vectors(input=[f"{url}/a.png", f"{url}/to/{url}/b.png"], modality="image")
    assert_close(np.array(vectors), library.embed_images([picture()] * 2))


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("{other}/a.png", "not a public address"),
        ("{allowed}/to/{other}/a.png", "not a public address"),
        ("{allowed}/to/http://localhost:{port}/a.png", "not a public address"),
        ("{allowed}/to/file:///a.png", "not allowed"),
        ("{allowed}/loop", "redirects more than"),
        ("{allowed}/absent", "status 404"),
        ("{allowed}/endless", "over 0.3 MB"),
        ("{allowed}/slow", "over 2 seconds"),
    ],
)
def test_a_url_is_refused(server, hosts, url, words):
    url = url.format(allowed=hosts[0].url, other=hosts[1].url, port=hosts[1].server_port)
    response = server.post(input=[url], modality="image")
    assert response.status_code == 400 and words in response.text
    assert hosts[1].asked == []


def test_the_address_rule():
    private = """127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 192.0.0.9
    255.255.255.255 ::1 :: fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1"""
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))


def test_an_unforeseen_error_has_openais_body_and_is_counted(caplog):
    async def broken(scope, receive, send):
        raise KeyError("the cause")

    metrics = Metrics()
    transport = httpx.ASGITransport(Recorder(Gate(broken, Settings(), metrics), metrics, set()))
    request = httpx.Request("GET", "http://127.0.0.1/")
    response = asyncio.run(httpx.AsyncClient(transport=transport).send(request))
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "the cause" in caplog.text and "the cause" not in response.text
    labels = {"route": "other", "status": "500"}
    assert metrics.registry.get_sample_value("vitpack_requests_total", labels) == 1


MANY = {"input": [data_uri(picture(8, 8, seed)) for seed in range(2000)], "modality": "image"}


def test_a_full_queue_refuses_and_recovers(server, hosts):
    slow = {"input": f"{hosts[0].url}/slow", "modality": "image"}
    held = [open_request(server, slow) for _ in range(3)]
    wait_until(lambda: server.metric("requests_in_progress") == 3)
    refused = server.post(input="a")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    for connection in held:
        connection.close()
    wait_until(lambda: server.metric("requests_in_progress") == 0)
    assert server.post(input="a").status_code == 200


def test_a_large_request_holds_up_no_text_and_ends_with_its_client(server):
    before = server.metric("batch_items_sum")
    with open_request(server, MANY):
        wait_until(lambda: server.metric("batch_items_sum") > before)
        server.vectors(input="a cat")
    wait_until(lambda: server.metric("requests_in_progress") == 0)
    server.vectors(input=MANY["input"][0], modality="image")
    assert server.metric("batch_items_sum") - before < 2000


def test_sigterm_drains(zoo):
    with serving("-m", zoo("siglip").path) as server, ThreadPoolExecutor() as pool:
        answer = pool.submit(server.vectors, **MANY)
        wait_until(lambda: server.metric("batch_items_sum") > 0)
        server.process.send_signal(signal.SIGTERM)
        assert len(answer.result()) == 2000 and server.process.wait(60) == 0


def test_an_empty_key_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("VITPACK_API_KEY", "")
    result = vitpack_command("serve", "-m", tmp_path)
    assert result.status == 2 and "--api-key is empty" in result.errors


def test_a_port_in_use(zoo, hosts):
    result = vitpack_command("serve", "-m", zoo("clip").path, "--port", hosts[0].server_port)
    assert result.status == 1 and "choose another --host or --port" in result.errors
