"""`llama-gateway pull`: fetch now what `serve` would fetch at first use."""

from gateway.config.settings import Settings
from gateway.library.bars import progress_bars
from gateway.library.models.files import fetch_files
from gateway.library.models.header import read_card
from gateway.library.store import Store


async def pull(settings: Settings, names: list[str]) -> int:
    store = Store()
    bases = map(settings.base_of, names or settings.models)
    local = {name: model for name in bases if (model := settings.models[name]).source}
    with progress_bars() as on_progress:
        for choice in dict.fromkeys(map(settings.engine_of, local.values())):
            await store.engines.refresh(choice, on_progress)
            engine = await store.engine(choice, on_progress)
            print(f"llama-server: {engine.server}")
        for name, model in local.items():
            engine = await store.engine(settings.engine_of(model))
            file, _ = await fetch_files(store, model, on_progress, engine)
            print(f"{name} ({model.kind or read_card(file).kind}): {file}")
    return 0
