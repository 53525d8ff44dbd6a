"""Starts the vLLM that VLLM_PYTHON names, on loopback, for tests and benchmarks."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": str(psutil.cpu_count(logical=False)),
}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_OPTIONS = "--host 127.0.0.1 --dtype float32 --enforce-eager --skip-mm-profiling"
# So that no answer comes from what vLLM has kept of another.
NO_CACHES = "--no-enable-prefix-caching", "--mm-processor-cache-gb", "0"


def file_connector(folder: Path) -> list[str]:
    config = {
        "ec_connector": "ECExampleConnector",
        "ec_role": "ec_consumer",
        "ec_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    return ["--ec-transfer-config", json.dumps(config)]


@contextmanager
def vllm_server(model: object, *options: str) -> Iterator[str]:
    """Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", str(model), "--port", str(port), *_OPTIONS.split(), *options]
    environment, url = _ENVIRONMENT | os.environ | _LOOPBACK, f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"vLLM did not start:\n{log.read()[-30_000:]}")
                time.sleep(0.5)
            yield url
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
