"""sentence-transformers, whose models are transformers' with a card about themselves."""

from typing import Any

from flownb.adapters.transformers import Transformers


class SentenceTransformers(Transformers):
    reaches = ("torch", "transformers")

    def identity(self, obj: Any, traits: dict[str, str]) -> tuple[Any, ...] | None:
        """A card is filled in as the model is used, and has no bearing on what that gives."""
        return () if type(obj).__name__.endswith("ModelCardData") else None


ADAPTER = SentenceTransformers()
