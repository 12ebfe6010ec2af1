"""Starts the `hf-longctx` command. It lies outside the package, so that `--help` need not wait for torch."""

import sys

HELP = """\
Usage: hf-longctx COMMAND [ARGS]...

  Long context for Hugging Face transformers.

Commands:
  train     Extend and fine-tune a model, or train a new one.
  extend    Extend a model's context, without training.
  window    Keep full attention only in the layers that need it, and give the
            others a window.
  convert   Save a checkpoint as an hf_longctx model, with the same logits.
  export    Save a model as a plain transformers one, which loads without this
            package, or as a GGUF file.
  generate  Answer questions about long files, which are read only once.
  chat      Talk about long files, which are read only once.
  plan      Say what to run and what it will take, or show a model's shapes,
            FLOPs and memory.
  push      Upload a model to the Hub.
  doctor    Show versions and backends, and check each kernel against its
            reference.
  data      Look at training data, or make long samples.
  eval      See how far a model reads.

hf-longctx COMMAND --help lists a command's options."""


def main() -> None:
    if sys.argv[1:] == ["--help"]:
        print(HELP)
        return
    from hf_longctx import cli

    cli.main()
