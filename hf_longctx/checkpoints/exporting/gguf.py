"""Exports a model to one GGUF file, by running llama.cpp's own converter."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_longctx.checkpoints.exporting.modelfile import modelfile
from hf_longctx.checkpoints.exporting.rewrite import Rewritten, rewrite
from hf_longctx.checkpoints.families.recurrent.qwen_delta import QWEN_HYBRIDS
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.messages import InputError, logger
from hf_longctx.outputs.whole import locked, whole_file, write_bytes

Outtype = Literal["auto", "f32", "f16", "bf16", "q8_0"]
_CONVERTER = "convert_hf_to_gguf.py"
_METADATA_EDITOR = "gguf-py/gguf/scripts/gguf_new_metadata.py"
_STOP_SLOTS = ("eos", "eot", "eom")  # where a GGUF file can state a stop token. The converter fills only the first.
# The converter looks for a layer that guesses further tokens in these, and an export has none.
_WITHOUT_MTP = QWEN_HYBRIDS


class Converted(Rewritten):
    modelfile: str


def export_gguf(
    source: str,
    output: Path,
    converter: Path | None = None,
    *,
    outtype: Outtype = "auto",
    tokenizer: str | None = None,
    dtype: str = "auto",
) -> Converted:
    """Write `source` to the GGUF file `output`, and a Modelfile for Ollama beside it."""
    script = _find_converter(converter)
    with locked(output):
        if output.exists():
            raise InputError(f"{output} exists already. Choose another file; nothing was changed.")
        _modelfile_beside(output)
        scratch = output.with_name(f".{output.name}.part")  # beside the output, since the temporary folder may be small
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            folder = scratch / "export" / output.stem  # the converter names the model after its folder
            result = rewrite(source, folder, tokenizer=tokenizer, dtype=dtype, stock=True, server="llama.cpp")
            words = load_tokenizer(str(folder))
            stops = _stop_tokens(folder, words)
            recipe = modelfile(output.name, result["max_length"], words, stops)

            logger.info(f"Running {script}")
            converted = scratch / "converted.gguf"
            _convert(script, [folder, "--outfile", converted, "--outtype", outtype], result["model_type"])
            with whole_file(output) as part:
                if stops and stops != [words.eos_token_id]:
                    slots = [word for slot in zip(_STOP_SLOTS, stops) for word in ("--special-token-by-id", *slot)]
                    _run(script.parent / _METADATA_EDITOR, converted, part, "--force", *slots)
                else:
                    shutil.move(converted, part)
                recipe_path = _modelfile_beside(output)
                write_bytes(recipe_path, recipe.encode())
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    servers = {"llama.cpp": result["servers"]["llama.cpp"]}
    return {**result, "output_dir": str(output), "servers": servers, "modelfile": str(recipe_path)}


def _find_converter(given: Path | None) -> Path:
    if given is None and (found := shutil.which(_CONVERTER)):
        return Path(found).resolve()
    if given is None:
        raise InputError(f"A GGUF file needs llama.cpp's converter. Name its {_CONVERTER} with --converter.")
    script = given / _CONVERTER if given.is_dir() else given
    if not script.is_file():
        raise InputError(f"There is no {script}. --converter takes llama.cpp's folder, or its {_CONVERTER}.")
    return script.resolve()


def _modelfile_beside(output: Path) -> Path:
    """The first name that is free: Modelfile, or else the GGUF file's own with that suffix."""
    for path in (output.with_name("Modelfile"), output.with_suffix(".Modelfile")):
        if not path.exists():
            return path
    raise InputError(f"{path} exists already. Choose another name for the GGUF file; nothing was changed.")


def _stop_tokens(folder: Path, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokenizer's end token, and then those at which the model's generation config stops."""
    stated = GenerationConfig.from_pretrained(folder).eos_token_id
    tokens = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    stops = [token for token in dict.fromkeys(tokens) if token is not None]
    if len(stops) > len(_STOP_SLOTS):
        raise InputError(
            f"A GGUF file holds {len(_STOP_SLOTS)} stop tokens, and this model has {len(stops)}. "
            "Shorten eos_token_id in its generation_config.json."
        )
    return stops


def _convert(script: Path, arguments: list[object], family: str) -> None:
    """Run the converter. For some families, newer ones stop without --no-mtp, and older ones stop at that flag."""
    try:
        _run(script, *arguments)
    except InputError:
        if family not in _WITHOUT_MTP:
            raise
        _run(script, *arguments, "--no-mtp")


def _run(script: Path, *arguments: object) -> None:
    command = [sys.executable, str(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        advice = ' It needs the gguf extra: pip install ".[gguf]"' if "sentencepiece'" in cause else ""
        raise InputError(f"llama.cpp's {script.name} failed: {cause.rstrip('.')}.{advice}")
