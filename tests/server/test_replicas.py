"""A server whose replicas are real processes, which really die."""

import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file
from support import poison
from support.measures import assert_close
from support.pictures import picture
from support.serving import data_uri, serving, wait_until

import vitpack

WHOLE = {"status": "ok", "workers": 2, "of": 2}
PICTURES = [picture(8, 8, seed) for seed in range(40)]


def replicas(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.Error):
            found += [child] if "parallel.worker" in " ".join(child.cmdline()) else []
    return found


def embed(server, images):
    return server.post(input=list(map(data_uri, images)), modality="image")


def assert_right(answer, expected):
    assert answer.status_code == 200, answer.text
    assert_close(np.array([entry["embedding"] for entry in answer.json()["data"]]), expected)


def wait_until_whole(server, restarts):
    wait_until(lambda: server.metric("worker_restarts_total") >= restarts)
    wait_until(lambda: server.http.get("/health").json() == WHOLE)


@pytest.fixture(scope="module")
def expected(zoo):
    return vitpack.load(zoo("siglip").path, precision="float32").embed_images(PICTURES)


@pytest.fixture
def server(request, zoo, tmp_path, on_start, monkeypatch):
    on_start(poison.SITE)
    monkeypatch.setenv("STALL_SECONDS", getattr(request, "param", "30"))
    model = shutil.copytree(zoo("siglip").path, tmp_path / "model")
    options = "-m", model, "--device", "cpu,cpu", "--cache-mb", 0
    with serving(*options) as server:
        yield server


def test_random_kills_under_load_fail_no_request(server, expected):
    chance, done = random.Random(0), threading.Event()

    def client(first):
        while not done.is_set():
            assert_right(embed(server, PICTURES[first::4]), expected[first::4])

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(client, first) for first in range(4)]
        try:
            for victims in (1, 2, 1, 1, 2):  # some are at work, and some still starting
                goal = server.metric("batch_items_sum") + chance.randrange(1, 80)
                wait_until(lambda goal=goal: server.metric("batch_items_sum") >= goal)
                living = replicas(server)
                for victim in chance.sample(living, min(victims, len(living))):
                    victim.kill()
            wait_until_whole(server, restarts=3)
        finally:
            done.set()
        for finished in clients:
            finished.result()
    assert server.metric("fatal_items_total") == 0 and len(replicas(server)) == 2
    assert "died with status -9" in "".join(server.log)


@pytest.mark.parametrize("server", ["2"], indirect=True)
@pytest.mark.parametrize("under_load", [True, False])
def test_replicas_that_are_stopped_are_replaced(server, expected, under_load):
    stopped = replicas(server)
    for replica in stopped:
        replica.suspend()
    if under_load:
        assert_right(embed(server, PICTURES), expected)
    wait_until_whole(server, restarts=2)
    assert not any(map(psutil.Process.is_running, stopped))
    assert "made no progress" in "".join(server.log)


def test_an_item_that_kills_fails_alone_and_kills_no_more(server, expected):
    paused = replicas(server)
    for replica in paused:
        replica.suspend()  # so that requests gather into one batch
    with ThreadPoolExecutor(13) as threads:
        answers = []
        for images in [*([p] for p in PICTURES[:6]), [PICTURES[20], poison.IMAGE]]:
            answers.append(threads.submit(embed, server, images))
            wait_until(lambda: server.metric("requests_in_progress") == len(answers))
        refused = answers.pop()
        answers += [threads.submit(embed, server, [image]) for image in PICTURES[6:12]]
        wait_until(lambda: server.metric("requests_in_progress") == 13)
        for replica in paused:
            replica.resume()
        for place, answer in enumerate(answers):
            assert_right(answer.result(), expected[place : place + 1])
    error = refused.result().json()["error"]
    assert (refused.result().status_code, error["index"]) == (400, 1)
    assert "kills the process" in error["message"] and "status -9" in error["message"]
    wait_until_whole(server, restarts=5)
    survivors = replicas(server)
    assert [embed(server, [poison.IMAGE]).status_code for _ in range(5)] == [400] * 5
    assert replicas(server) == survivors and server.metric("fatal_items_total") == 6


def test_replicas_that_cannot_start_give_503_and_none_outlives_the_server(server, tmp_path):
    weights = tmp_path / "model/model.safetensors"
    save_file({name: -values for name, values in load_file(weights).items()}, tmp_path / "new")
    (tmp_path / "new").replace(weights)
    for replica in replicas(server):
        replica.kill()
    wait_until(lambda: server.http.get("/health").status_code == 503)  # noticed with no request
    answer = server.post(input="a")
    assert answer.status_code == 503 and "a restart failed" in answer.text
    assert "has changed since it was first loaded" in answer.text
    left = replicas(server)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0 and not any(map(psutil.Process.is_running, left))
