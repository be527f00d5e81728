"""The clients of OpenAI and Anthropic reach outside, but what they answer is plain data."""

import sys

from flownb.adapters.base import Adapter


class ModelClient(Adapter):
    def is_query(self, chain: tuple[str, ...]) -> bool:
        is_generation = {"completions", "embeddings", "messages", "responses"} & {*chain[-2:-1]}
        return bool(is_generation) and "threads" not in chain and chain[-1] != "delete"

    def is_data(self, kind: type) -> bool:
        return issubclass(kind, getattr(sys.modules.get("pydantic"), "BaseModel", ()))


ADAPTER = ModelClient()
