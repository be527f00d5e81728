"""Hugging Face's transformers. A model is known by its files, and not by what the hub says."""

import os
from collections.abc import Collection

from flownb.adapters.base import Adapter, CallSite, Forecast
from flownb.adapters.torch import GENERATOR
from flownb.engine.access import NUMPY_RANDOM, RANDOM, file
from flownb.engine.reasons import Code

_OF_A_MODEL = (".bin", ".json", ".model", ".onnx", ".safetensors", ".txt", ".jinja")


class Transformers(Adapter):
    is_self_contained = ignores_set_order = True
    reaches: tuple[str, ...] = ("torch",)
    companions: tuple[str, ...] = ("kernels", "tokenizers")

    def predict(self, call: CallSite, forecast: Forecast) -> None:
        if call.dotted.startswith("transformers.") and call.name == "set_seed":
            forecast.access.binds |= {RANDOM, NUMPY_RANDOM, GENERATOR}
            forecast.access.writes |= {RANDOM, NUMPY_RANDOM, GENERATOR}
        elif call.name in ("push_to_hub", "Trainer", "Seq2SeqTrainer"):
            forecast.is_snapshot(Code.CALLS(call.name))
        elif call.name == "save_pretrained":
            forecast.access.writes.add(file(f"{call.text(0)}/*"))
        elif call.name in ("from_pretrained", "SentenceTransformer", "CrossEncoder"):
            forecast.access.reads.add(file(f"{call.text(0)}/model"))

    def counts(self, callers: Collection[str], path: str | None) -> bool | None:
        # Weights are opened by compiled code, but always after a look at whether they are there.
        if path and (path.endswith(_OF_A_MODEL) or f"{os.sep}refs{os.sep}" in path):
            return True if os.path.isfile(path) else None
        return False if "huggingface_hub" in callers else None


ADAPTER = Transformers()
