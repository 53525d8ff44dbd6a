"""The log, request ids and browsers."""

import json
import signal
import subprocess

import httpx
import pytest
from support.commands import COMMAND, vitpack_command
from support.serving import serving, wait_until

KEY = {"Authorization": "Bearer hush-key"}
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def server(zoo):
    options = ["--log-format=json", "--log-level=DEBUG", "--api-key=hush-key"]
    origins = "--cors-origin=http://localhost:3000, https://App.example:443/"
    with serving("-m", zoo("clip").path, *options, origins, headers=KEY) as server:
        yield server


def line_of(server, response):
    request_id = response.headers["x-request-id"]
    wait_until(lambda: request_id in "".join(server.log))
    (line,) = [line for line in server.log if request_id in line]
    return line


def test_a_request_leaves_one_line_without_content_or_keys(server):
    response = server.http.post(
        "/v1/embeddings?key=hush", json={"input": "hush " * 100}, headers={"X-Request-ID": "job/7"}
    )
    expected = {"id": "job/7", "method": "POST", "path": "/v1/embeddings", "status": 200}
    expected |= {"level": "info", "client": "127.0.0.1", "bytes_sent": len(response.content)}
    assert json.loads(line_of(server, response)).items() >= expected.items()
    refused = httpx.get(f"{server.url}/metrics", headers={"Authorization": "Bearer hush"})
    assert json.loads(line_of(server, refused))["status"] == 401
    assert any("a text was cut" in json.loads(line)["message"] for line in server.log)
    assert "hush" not in "".join(server.log)


def test_a_client_cannot_forge_a_line(zoo):
    forged = {"X-Request-ID": b"a status=200 \x9b", "X-Forwarded-For": "b status=200"}
    with serving("-m", zoo("clip").path) as server:
        response = server.http.get("/c%0A%1B%20status=200", headers=forged | {"Origin": PAGE})
        line = line_of(server, response)
    assert server.log == [line] and line[:-1].isprintable()
    names = [word.partition("=")[0] for word in line.split()[3:]]
    assert names == ["id", "client", "method", "path", "status", "seconds", "bytes_sent"]
    assert "access-control-allow-origin" not in response.headers


def test_the_level_can_silence_requests(zoo):
    with serving("-m", zoo("clip").path, "--log-level", "warning") as server:
        server.vectors(input="a")
        server.vectors(input="a " * 100)
        wait_until(lambda: server.log)
    assert ["warning a text was cut" in line for line in server.log] == [True]


def test_a_log_that_nobody_reads_stops_nothing(zoo):
    command = [*COMMAND, "serve", "--port", "0", "-m", zoo("clip").path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("serving")).split()[-1]
            with httpx.Client(timeout=60, trust_env=False) as client:
                for _ in range(200):  # twice what a pipe holds
                    assert client.get(f"{url}/{'%20' * 200}").status_code == 404
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("origin", [PAGE, "https://other.example"])
def test_only_a_listed_origin_may_read_answers(server, origin):
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    url = f"{server.url}/v1/embeddings"
    preflight = httpx.options(url, headers={"Origin": origin, **asks})
    keyless = httpx.post(url, headers={"Origin": origin})
    assert (preflight.is_success, keyless.status_code) == (origin == PAGE, 401)
    for response in (preflight, keyless):
        assert response.headers.get("access-control-allow-origin") == (
            PAGE if origin == PAGE else None
        )


def test_an_origin_needs_its_scheme(tmp_path):
    result = vitpack_command("serve", "-m", tmp_path, "--cors-origin", "app.example")
    assert result.status == 2 and "--cors-origin takes a scheme" in result.errors


def test_a_probe_may_use_head(server):
    assert httpx.head(f"{server.url}/health").status_code == 200
