"""What a Modelfile of Ollama's means here: the settings that it gives, and whether it can be served. Pure."""

import re
from contextlib import suppress

from gateway.config.models import ModelSettings
from gateway.config.presets import checked_preset
from gateway.core.model import Card, Kind
from gateway.core.types import Json
from gateway.dialects.ollama.requests import OPTIONS, sampling
from gateway.library.failure import unavailable
from gateway.library.models.ollama_store import Modelfile

ADVICE = (
    "Use a GGUF that was made for llama.cpp: find the model on Hugging Face, and name it hf.co/OWNER/REPO."
)
_FOR_CHAT = re.compile(r"\.(System|Messages|Response)\b")  # a base model's template has none of these


def settings_of(system: str, messages: list[Json], parameters: Json) -> tuple[Json, list[str]]:
    """A model's entry in the config, not yet validated, and the parameters that have no place in one."""
    turns = [{"role": each.get("role"), "content": each.get("content", "")} for each in messages]
    defaults = sampling(parameters) | {key: it for key, it in (("system", system), ("messages", turns)) if it}
    if "n_predict" in defaults:
        defaults["max_tokens"] = defaults.pop("n_predict")
    # The slots share it, or it would take four times the memory that it took in Ollama.
    sized = {"context": parameters["num_ctx"], "shared_kv": True} if parameters.get("num_ctx") else {}
    return {"defaults": defaults} | sized, sorted(parameters.keys() - {*OPTIONS.values(), "num_ctx"})


def with_modelfile(model: ModelSettings, modelfile: Modelfile | None) -> ModelSettings:
    """The Modelfile speaks where `model.own` is silent. A value that no request could have is left out."""
    if modelfile is None:
        return model
    given, _ = settings_of(modelfile.system, modelfile.messages, modelfile.parameters)
    defaults: Json = {}
    for key, value in given["defaults"].items():
        with suppress(ValueError):
            defaults |= checked_preset({key: value})
    update: Json = {"defaults": model.defaults | defaults | model.own.defaults}
    if model.own.context is None and type(context := given.get("context")) is int and 0 < context < 2**31:
        update |= {"context": context, "shared_kv": model.shared_kv is not False}
    return model.model_copy(update=update)


def check_usable(modelfile: Modelfile, card: Card | None = None, has_template: bool = False) -> None:
    """`has_template` says that the config gives the model a chat template."""
    if modelfile.weights is None:
        raise unavailable(f"It has no GGUF file, and runs only in Ollama or its cloud. {ADVICE}")
    if modelfile.adapters:
        raise unavailable(
            "It has an ADAPTER. In the config, name its base model as `source`, "
            f"with `args: [--lora, {modelfile.adapters[0]}]`."
        )
    lacks_template = card and card.kind is Kind.CHAT and not (card.chat_template or has_template)
    if lacks_template and (modelfile.renderer or _FOR_CHAT.search(modelfile.template)):
        raise unavailable(
            f"Its GGUF has no chat template, and llama.cpp cannot read Ollama's. {ADVICE} "
            "Or give it `args: [--chat-template-file, FILE.jinja]` in the config."
        )
