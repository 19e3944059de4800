"""Lists the models of Ollama's store, each under its old name."""

import os
from pathlib import Path

from gateway.cli.importing.draft import Draft
from gateway.config.load import ConfigError, ollama_store_at
from gateway.core.errors import GatewayError
from gateway.library.models.header import read_card
from gateway.library.models.modelfile import check_usable, settings_of
from gateway.library.models.ollama_store import OllamaName, OllamaStore
from gateway.library.store import Store


def convert(folder: Path | None, draft: Draft) -> None:
    usual = OllamaStore.usual()
    store = OllamaStore((ollama_store_at(folder) or folder).absolute()) if folder else usual
    if not (names := store.names()):
        raise ConfigError(f"{store.folder}: no model of Ollama's can be read here; name its store's folder")
    draft.note(f"Keep {store.folder}: the models are served from there.")
    draft.note("For clients to need no change, stop Ollama and add `port: 11434`.")
    draft.note(
        "Ollama shortens a chat that is too long. For that, add `model_defaults: {overflow: truncate}`."
    )
    # `ollama:` looks in one store, and would download what is not there.
    by_name = store.folder.resolve() == usual.folder.resolve()
    if by_name and os.environ.get("OLLAMA_MODELS"):
        draft.note(f"Run the gateway with OLLAMA_MODELS={store.folder}, as this was.")
    for name in names:
        try:
            _add(draft, store, name, by_name)
        except GatewayError as error:
            draft.leave_out(str(name), error)


def _add(draft: Draft, store: OllamaStore, name: OllamaName, by_name: bool) -> None:
    label = str(name).removesuffix(":latest")
    if not (found := store.read(name)):
        draft.leave_out(label, "some of its files are missing.")
        return
    check_usable(found, read_card(found.weights) if found.weights else None)
    settings, ignored = settings_of(found.system, found.messages, found.parameters)
    if by_name:
        Store().cached(f"ollama:{name}")  # which notes where it lies, so that no namesake takes its place
        draft.add(label, {"source": f"ollama:{name}"})
    else:
        projector = found.projector and str(found.projector)
        draft.add(label, {"source": str(found.weights)}, mmproj=projector, **settings)
    if ignored:
        draft.note(f"Not carried over: the parameters {', '.join(ignored)}.", label)
    if found.template.strip() not in ("", "{{ .Prompt }}"):
        draft.note("Its TEMPLATE gives way to the chat template in the GGUF.", label)
