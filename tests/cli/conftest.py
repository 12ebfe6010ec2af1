import json

import pytest

from hf_longctx.cli import main
from tests.helpers import stock, tokenizer


@pytest.fixture
def cli(capsys, datasets_cache, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, which holds a small Llama and two texts. Returns its JSON, stdout or error."""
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
