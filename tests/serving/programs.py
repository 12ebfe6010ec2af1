"""Starts real servers on 127.0.0.1, each with one thread. `make test-servers` installs llama.cpp and MLX."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import psutil

from tests.helpers import ROOT

SERVERS = ROOT / ".venv" / "servers"
CONVERTER, PACKAGES = SERVERS / "converter", SERVERS / "python"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def llama_server(gguf, context):
    options = ["--ctx-size", context, "--parallel", 1, "--threads", 1, "--no-warmup", "--offline"]
    return running([SERVERS / "llama" / "bin" / "llama-server", "--model", gguf, *options])


def mlx_server():
    """It loads the folder that each request names as its model. Uncompiled, it needs no C++ compiler."""
    return running([sys.executable, "-m", "mlx_lm", "server"], PYTHONPATH=str(PACKAGES), MLX_DISABLE_COMPILE="1")


@contextlib.contextmanager
def running(command, cwd=None, **variables):
    """Run a server on a free port, and yield the address of its API once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | _ONE_THREAD | {"HF_HUB_OFFLINE": "1"} | variables
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = psutil.Popen(words, cwd=cwd, env=env, stdout=log, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + 300
            while not _is_ready(server, port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"The server did not start: {log.read()[-2000:]}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            if server.poll() is None:
                for process in [*server.children(recursive=True), server]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                server.wait()


def _is_ready(server, port):
    """Whether this very process holds the port, and has loaded its model."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError, psutil.Error):
        if any(found.status == psutil.CONN_LISTEN and found.laddr.port == port for found in server.net_connections()):
            with direct.open(f"http://127.0.0.1:{port}/health", timeout=5):
                return True
    return False
