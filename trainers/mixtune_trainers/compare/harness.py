"""A model as lm-eval calls it, with its responses cached."""

import functools
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from huggingface_hub import constants
from lm_eval.api.model import LM

from mixtune import __version__
from mixtune.runs import base_model, model_files
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec
from mixtune_data.tokenizer import load_tokenizer
from mixtune_trainers.export.chat import inference_dtype, load_module
from mixtune_trainers.step.attention import avoid_cudnn_attention

_LIBRARIES = ("lm_eval", "transformers", "tokenizers", "peft", "torch")
_BATCH_ROWS = {"cpu": 4, "cuda": "auto"}


class HarnessModel(LM):  # type: ignore[misc]
    """It is loaded when the first response is missing.

    What is cached is the responses, by all that they follow from. The scores are always computed anew, so a change
    to a task's data, prompt or metric cannot meet an old figure.
    """

    def __init__(
        self, model: ModelSpec, device: torch.device, on_progress: Callable[[], None], *, cached: bool
    ) -> None:
        super().__init__()
        self._on_progress = on_progress
        self._model, self._device = model, device
        self._cached = cached and not model.trust_remote_code  # Its code may change unseen.

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return [tuple(response) for response in self._responses("loglikelihood", requests)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[Any]:
        return self._responses("loglikelihood_rolling", requests)

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return self._responses("generate_until", requests)

    def _responses(self, kind: str, requests: list[Any]) -> list[Any]:
        if not self._cached:
            return list(getattr(self._loaded, kind)(requests, disable_tqdm=True))
        asked = json.dumps([self._identity, kind, [request.args for request in requests]], sort_keys=True, default=str)
        name = hashlib.sha256(asked.encode()).hexdigest()
        file = Location(Path(constants.HF_HUB_CACHE, "mixtune-benchmarks", f"{name}.json"))
        with suppress(OSError, ValueError):
            return list(json.loads(file.read_bytes()))
        responses = list(getattr(self._loaded, kind)(requests, disable_tqdm=True))
        with suppress(OSError):
            file.write_bytes(json.dumps(responses).encode())
        return responses

    @functools.cached_property
    def _loaded(self) -> Any:
        from lm_eval.models.huggingface import HFLM

        avoid_cudnn_attention()
        model = HFLM(
            load_module(self._model, self._device).eval(),
            tokenizer=self._tokenizer,
            backend="causal",
            batch_size=_BATCH_ROWS[self._device.type],
            max_length=base_model.context_limit(self._model),
        )
        model.set_cache_hook(SimpleNamespace(add_partial=lambda *response: self._on_progress()))
        return model

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model)

    @functools.cached_property
    def _identity(self) -> list[str]:
        models = filter(None, (self._model, base_model.adapter_base(self._model)))
        hardware = torch.cuda.get_device_name() if self._device.type == "cuda" else "cpu"
        return [
            *map(_contents, models),
            self._tokenizer.backend_tokenizer.to_str(),
            str(self._tokenizer.special_tokens_map),
            f"{hardware} {inference_dtype(self._model, self._device)} {__version__}",
            *map(metadata.version, _LIBRARIES),
        ]


def _contents(model: ModelSpec) -> str:
    """Its commit on the Hub, or else every byte of its weights and settings."""
    if base_model.on_hub(model):
        return f"{model.path}@{base_model.fingerprint(model)}"
    folder = base_model.fetch(model, weights=True)
    names = {*model_files.weight_files(Location(folder)), *(file.name for file in folder.glob("*config.json"))}
    digests = []
    for name in sorted(names):
        with (folder / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)
