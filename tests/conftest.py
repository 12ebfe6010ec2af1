import gc
import json
import os

import pytest
import torch

# Both must be set before the libraries that read them are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores already
    torch.set_num_threads(1)
# Tests that compare training steps need float32, on a GPU too.
os.environ.setdefault("ACCELERATE_MIXED_PRECISION", "no")
# Stock transformers is a reference only on its own code, which on a GPU it would replace with kernels from the Hub.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # only the property tests need it
    pass
else:
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=25,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh():
    from hf_longctx.messages import say_once

    torch.manual_seed(0)
    say_once.cache_clear()


@pytest.fixture(autouse=True)
def _quick_collections():
    """Hide older objects from the garbage collector. Each phase of training calls it, which took most of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def datasets_cache(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def cli(capsys, datasets_cache, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, which holds a small Llama and two texts. Returns its JSON, stdout or error."""
    from hf_longctx.cli import main
    from tests.helpers import stock, tokenizer

    monkeypatch.chdir(tmp_path)
    stock("llama", eos_token_id=0, bos_token_id=None).save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    (tmp_path / "texts").mkdir()
    for name, line in {"a": "The tide comes in at six. ", "b": "Rain fell on the hills today. "}.items():
        (tmp_path / "texts" / f"{name}.txt").write_text(line * 30)

    def run(line, *more, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        if fails:
            assert not out and "Traceback" not in err and err.splitlines()[-1].startswith("Error: ")
            return err.splitlines()[-1]
        return json.loads(out) if "--json" in line else out

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points huggingface_hub at a server of the test's own. `hub.env` does so for a new process."""
    from huggingface_hub import constants, hf_api

    from tests.hub.server import TOKEN, Hub

    server = Hub()
    server.env = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
    server.env |= {name: str(tmp_path / name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE")}
    settings = {"ENDPOINT": server.url, "HF_HUB_DISABLE_XET": True, "HF_TOKEN_PATH": str(tmp_path / "no-token")}
    settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}"}
    for name, value in (settings | {"HF_HUB_CACHE": server.env["HF_HUB_CACHE"]}).items():
        monkeypatch.setattr(constants, name, value)
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # a client that remembers its endpoint
    yield server
    server.shutdown()
    server.server_close()
