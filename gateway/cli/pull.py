"""`llama-gateway pull`: fetch now what `serve` would fetch at first use."""

from gateway.config.settings import Settings
from gateway.fleet.planning import card_of, fetch_files
from gateway.store.bars import progress_bars
from gateway.store.store import Store


async def pull(settings: Settings, names: list[str]) -> int:
    store = Store()
    local = {name: model for name in names or settings.models if (model := settings.models[name]).source}
    with progress_bars() as on_progress:
        if local:
            engine = await store.engine(settings.llama_server or settings.llama_build, on_progress)
            print(f"llama-server: {engine.server}")
        for name, model in local.items():
            file, _ = await fetch_files(store, model, on_progress)
            print(f"{name} ({(await card_of(file, model)).kind}): {file}")
    return 0
