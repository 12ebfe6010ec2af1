"""What a trainer does to write the card of one of our models, and to upload it."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from transformers import PreTrainedModel, TrainingArguments

from hf_longctx.checkpoints.adapters.saving import saving_adapter
from hf_longctx.hub.folder import update_card
from hf_longctx.hub.upload import Repository
from hf_longctx.messages import InputError, logger, say_once
from hf_longctx.models.decoder import Decoder

_METADATA = {"license": "license", "language": "language", "tags": "tags", "dataset_tags": "datasets"}


@contextlib.contextmanager
def saving_with_card(model: PreTrainedModel, folder: Path) -> Iterator[None]:
    """Wrap `Trainer`'s save, so that an adapter keeps its extension and the card knows of the tokenizer."""
    with saving_adapter(model, folder) if Decoder(model).has_adapter else contextlib.nullcontext():
        yield
    update_card(folder)


@contextlib.contextmanager
def without_token(args: TrainingArguments) -> Iterator[None]:
    """Hide the Hub's token, since `Trainer` pickles its arguments into every folder that it saves."""
    token, args.hub_token = args.hub_token, None
    try:
        yield
    finally:
        args.hub_token = token


def card_metadata(given: Mapping[str, object]) -> dict[str, object]:
    """Turn the arguments of `Trainer.create_model_card` into the metadata of our card."""
    metadata = {}
    for name, value in given.items():
        if value and name in _METADATA:
            metadata[_METADATA[name]] = [value] if isinstance(value, str) and name != "license" else value
        elif value and name != "model_name":
            say_once(f"{name} is ignored: the card is written from the model's own history.")
    return metadata


def push_checkpoint(args: TrainingArguments, folder: Path, step: int) -> None:
    if args.hub_strategy != "every_save":
        say_once("Of each checkpoint, only the model is pushed. The optimiser's state stays here.")
    try:
        repository_for(args).upload(folder, commit_message=f"Step {step} of training")
    except InputError as error:
        logger.warning(f"This checkpoint was not pushed, and training goes on. {error}")


def repository_for(
    args: TrainingArguments, token: str | None = None, private: bool | None = None, revision: str | None = None
) -> Repository:
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    private = args.hub_private_repo if private is None else private
    return Repository(name, token or args.hub_token, private, revision or args.hub_revision)
