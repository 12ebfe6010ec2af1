from hf_longctx.models.config import CONFIGS  # noqa: F401


def register() -> None:
    __import__("hf_longctx.integrations").integrations.register()
