"""`llama-gateway bench`: a model's speed as the gateway runs it, and what would raise it."""

import contextlib
import random
import secrets
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median

from pydantic import TypeAdapter

from gateway.cli.remote import NoGateway, Remote
from gateway.cli.serving.serve import private_gateway, private_settings
from gateway.cli.status import memory
from gateway.cli.tables import indented_json, printable
from gateway.config.load import ConfigError
from gateway.config.settings import Settings
from gateway.core.model import Kind, name_key
from gateway.core.status import FleetStatus, ModelStatus, State
from gateway.core.types import Json
from gateway.library.bars import progress_bars
from gateway.library.models.header import read_card
from gateway.library.models.source import HubSource, is_gguf, on_hub
from gateway.library.store import Store
from gateway.placement.advice import speed_advice
from gateway.placement.devices import host_cores

ROUNDS, ROUND_SECONDS = 3, 3  # for each of the two speeds
_WORDS = "the a of old river stone road wool salt winter market bridge valley people near and crossed high"
_STORY = "The lighthouse keeper had not spoken to anyone for eleven days when a boat came. It was"
# Repeated text would let speculation write at a speed that prose never sees.
_VARIED = {"temperature": 0.8, "dry_multiplier": 2, "ignore_eos": True}
Sample = tuple[int, float]  # tokens, and the seconds that they took


async def run(settings: Settings, names: list[str], as_json: bool) -> int:
    async with _gateway_for(settings, names[0] if names else None) as (remote, name, running):
        print(f"Measuring {printable(name)} ...", file=sys.stderr)
        await remote.ask("/tokenize", {"model": name, "content": ""}, None)  # which loads it
        _, before = await _look(remote, name)
        room = (before.context or 512) // 2
        reading = await _rate(partial(_read, remote, before), 16, min(room, 2048))
        writes = before.kind in (Kind.CHAT, None)
        writing = await _rate(partial(_write, remote, name), 6, min(room, 256)) if writes else None
        fleet, model = await _look(remote, name)
    engine = next((each for each in fleet.engines if each.name == model.engine), None)
    replica = next((each for each in model.replicas if each.state is State.READY), None)
    report = {
        "model": name,
        "quantization": model.card.quantization if model.card else None,
        "gateway": remote.url if running else None,
        "reading": reading,
        "writing": writing,
        "other_requests": max(before.busy, model.busy),
        "engine": model.engine,
        "kernels": engine.kernels if engine else (),
        "devices": replica.memory if replica else {},
        "spilled": replica.spilled if replica else None,
        "speculation": model.speculation,
        "advice": speed_advice(model, engine, host_cores() if fleet.role == "node" else None),
    }
    print(indented_json(report) if as_json else render(report))
    return 0


def render(report: Json) -> str:
    where = f"the gateway at {report['gateway']}" if report["gateway"] else "a gateway of its own"
    busy = ", which is busy with other requests" if report["other_requests"] else ""
    rows = {
        "Model": ", ".join(filter(None, (report["model"], report["quantization"], f"on {where}{busy}"))),
        "Reads": f"{report['reading']:,.1f} tokens a second",
        "Writes": report["writing"] and f"{report['writing']:,.1f} tokens a second",
        "Engine": report["engine"],
        "Kernels": report["engine"] and (" ".join(report["kernels"]) or "none"),
        "Devices": memory(report["devices"], report["spilled"]),
        "Speculation": report["writing"] and report["engine"] and (report["speculation"] or "off"),
    }
    lines = [f"{label:13}{value}" for label, value in rows.items() if value]
    if report["advice"]:
        lines += ["", "To make it faster:", *(f"- {each}" for each in report["advice"])]
    return "\n".join(map(printable, lines))


async def _rate(sample: Callable[[int], Awaitable[Sample]], least: int, most: int) -> float:
    """Tokens a second. A first, small sample warms the model up, and each one sizes the next."""
    tokens, seconds = await sample(least)
    rates: list[float] = []
    give_up = time.monotonic() + ROUNDS * ROUND_SECONDS
    while len(rates) < ROUNDS and time.monotonic() < give_up:
        tokens, seconds = await sample(max(least, min(int(ROUND_SECONDS * tokens / seconds), most)))
        rates.append(tokens / seconds)
    return round(median(rates), 1)


async def _read(remote: Remote, model: ModelStatus, tokens: int) -> Sample:
    text = " ".join(random.choices(_WORDS.split(), k=tokens))
    ask: Json = {"model": model.name}
    if model.kind in (Kind.CHAT, None):
        ask |= {"prompt": text, "n_predict": 1, "cache_prompt": False}
        timings = (await remote.ask("/completion", ask, None))["timings"]
        return timings["prompt_n"], timings["prompt_ms"] / 1000
    path = "/v1/embeddings" if model.kind is Kind.EMBEDDING else "/v1/rerank"
    ask |= {"input": text} if model.kind is Kind.EMBEDDING else {"query": "wool", "documents": [text]}
    started = time.monotonic()
    return (await remote.ask(path, ask, None))["usage"]["prompt_tokens"], time.monotonic() - started


async def _write(remote: Remote, name: str, tokens: int) -> Sample:
    ask = {"model": name, "prompt": _STORY, "n_predict": tokens} | _VARIED
    timings = (await remote.ask("/completion", ask, None))["timings"]
    if timings["predicted_n"] < 2:
        raise ConfigError(
            f"{name} stops after one token, so its writing cannot be timed; see its `overrides`"
        )
    return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000  # the first comes with the prompt


async def _status(remote: Remote) -> FleetStatus:
    return TypeAdapter(FleetStatus).validate_python(await remote.ask("/status?events=0"))


async def _look(remote: Remote, name: str) -> tuple[FleetStatus, ModelStatus]:
    fleet = await _status(remote)
    if model := next((each for each in fleet.models if each.name == name), None):
        return fleet, model
    raise ConfigError(f"{remote.url} no longer serves {name}")


@contextlib.asynccontextmanager
async def _gateway_for(settings: Settings, given: str | None) -> AsyncIterator[tuple[Remote, str, bool]]:
    """A gateway that serves the model, the model's name there, and whether that one was running already."""
    remote, name = Remote.of(settings, None), given and settings.base_of(given)
    try:
        served = [each for each in (await _status(remote)).models if not each.base]
    except NoGateway:
        served = []
    served = [each for each in served if not name or _is_same(each, name, settings)]
    if served:
        yield remote, min(served, key=lambda each: (each.kind is not Kind.CHAT, not each.loaded)).name, True
        return
    if not (models := settings.without_variants().models):
        raise ConfigError(f"no gateway at {remote.url} has a model, nor has the config; name one")
    name = name or min(models, key=lambda each: models[each].kind not in (Kind.CHAT, None))
    model = models[name].model_copy(update={"preload": False, "fallback": ()})
    key = secrets.token_hex()
    admin = {"name": "bench", "key": key, "admin": True}  # or /status would hide the engine
    alone = private_settings(settings, models={name: model}, api_keys=[admin])
    with progress_bars() as on_progress:
        async with private_gateway(alone, on_progress) as (_, url):
            yield Remote(url, key), name, False


def _is_same(served: ModelStatus, name: str, settings: Settings) -> bool:
    """Two quantizations of a repository, or two files, can go by one name."""
    source, card = settings.models[name].source, served.card
    if name_key(served.name) != name_key(name):
        return False
    if not source or not card:
        return True
    if file := Store().cached(source):
        return read_card(file).file_bytes == card.file_bytes
    selector = HubSource.parse(source).selector if on_hub(source) else ""
    return not selector or is_gguf(selector) or card.quantization in selector.upper()
