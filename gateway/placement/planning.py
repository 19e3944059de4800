"""From a model's settings to how it is launched and what it needs, given the models around it."""

import asyncio
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from gateway.config import flags
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Card, Engine, Kind, ModelFile
from gateway.library.models.files import own_projector
from gateway.library.models.header import identify, read_model
from gateway.library.store import Store
from gateway.placement import footprint, tuning
from gateway.placement.allot import MAX_CLAIMS, Claim, Portion, allot
from gateway.placement.command import Launch
from gateway.placement.context import largest_default, promised_default
from gateway.placement.devices import Build
from gateway.placement.estimator import Estimator
from gateway.placement.fitting import Fit, Fitter, Wish, advice
from gateway.placement.hardware import OVERHEAD, Hardware
from gateway.placement.place import HOST, Shares, charged, fits, on_gpus
from gateway.placement.plan import Plan

DEFAULT_SLOTS = 4


def plan_remote(name: str, settings: ModelSettings) -> Plan:
    return with_lifetime(Plan(name, len(settings.urls)), settings)


def with_lifetime(plan: Plan, model: ModelSettings) -> Plan:
    return replace(plan, keep_alive=model.lifetime, preload=model.loads_at_start, pinned=model.pinned)


class Recipe(NamedTuple):
    """What a model is planned from."""

    settings: ModelSettings
    engine: Engine
    mtp: bool = True  # false once its MTP head has failed to load


Planned = tuple[Plan, tuple[Launch, ...]]  # with a launch for each layout


class Planner:
    def __init__(self, store: Store, hardware: Hardware, settings: Settings, exact: bool = False) -> None:
        """Unless `exact`, the header's word is taken for a model that is far smaller than its room."""
        self._store, self._hardware, self._exact = store, hardware, exact
        self._estimator = Estimator(store.answers)
        self._headers: dict[Path, ModelFile] = {}
        self.settings = settings

    async def header(self, path: Path, kind: Kind | None = None) -> ModelFile:
        known = self._headers.get(path)
        if known is None or known.identity != identify(path):
            known = self._headers[path] = await asyncio.to_thread(read_model, path)
        return replace(known, card=replace(known.card, kind=kind)) if kind else known

    async def build(self, recipe: Recipe) -> Build:
        env = tuple(recipe.settings.env.items())
        # The first build to list a card names it, and that should not depend on which model is asked for.
        if not self._hardware.devices and (usual := self._store.engines.find(self.settings.usual_engine)):
            with suppress(GatewayError):
                await self._hardware.survey(usual, (), self.settings.usual_engine)
        return await self._hardware.survey(recipe.engine, env, self.settings.engine_of(recipe.settings))

    async def wish(self, name: str, recipe: Recipe, modest: bool = False) -> Wish:
        """For a model whose files are here."""
        build, model, args = await self.build(recipe), recipe.settings, recipe.settings.args
        path = self._store.cached(model.source or "")
        if path is None:
            raise GatewayError(Code.MODEL_UNAVAILABLE, f"{model.source} is not on this machine")
        file = await self.header(path, model.kind)
        projector = own_projector(self._store, model)
        if model.mmproj:
            projector = self._store.cached(model.mmproj, projector=True)
        given = flags.value(args, flags.DRAFT)
        draft = await self.header(self.settings.folder / given) if given else None
        gpus = {self._hardware.name(build, theirs): theirs for theirs in _gpus(name, args, build)}
        slots, card = model.slots or DEFAULT_SLOTS, file.card
        shared = _shares_cache(model, card)
        size = projector.stat().st_size if projector else 0
        launch = Launch(name, build, file, projector, draft, args, slots, shared, size, model.speculate)
        # With --kv-unified in `args`, the slots have always pooled a `context` each.
        pooled = slots if model.shared_kv is None and flags.has(args, flags.SHARED_KV) else 1
        if model.context:
            context = _usable_context(launch, model.context, pooled, model.env)
            return Wish(replace(launch, context=context), context, True, gpus)
        room = self._hardware.room(self.settings.memory)
        by_host = not gpus or flags.has(args, flags.GPU_LAYERS + flags.CPU_TENSORS + flags.HOST_KV)
        usable = {each: room[each] for each in ([HOST] if by_host else gpus)}
        floor = pooled * promised_default(card, slots, usable)
        largest = max(largest_default(card, slots, shared, modest or not gpus), floor)
        return Wish(replace(launch, context=largest), floor, False, gpus)

    async def plan(
        self,
        name: str,
        models: Mapping[str, Recipe],
        running: Mapping[str, Plan],
        cap: Mapping[str, int],
        context_only: bool,
    ) -> Planned:
        """`models` are all that we run ourselves. `cap` lowers the room, after a load that ran out of it."""
        held: Counter[str] = Counter()
        # Pinned models choose first: those that run, and then the others in the config's order.
        pinned = [each for each in models if models[each].settings.pinned]
        pinned.sort(key=lambda each: each not in running)
        for other in pinned[: pinned.index(name)] if name in pinned else pinned:
            with suppress(GatewayError, OSError):
                plan = running.get(other) or (await self._beside(held, other, models, {}, False))[0]
                room = self._hardware.room(self.settings.memory)
                for layout in islice(cycle(plan.layouts), plan.replicas):
                    if fits(layout, {each: room[each] - held[each] for each in room}, plan.unified):
                        held += charged(layout, plan.unified)
        return await self._beside(held, name, models, cap, context_only)

    async def _beside(
        self,
        held: Counter[str],
        name: str,
        models: Mapping[str, Recipe],
        cap: Mapping[str, int],
        context_only: bool,
    ) -> Planned:
        model, library = models[name].settings, len(models) > MAX_CLAIMS
        wish = await self.wish(name, models[name], modest=library and self.settings.max_loaded != 1)
        portion = None if library else await self._portion(name, wish, models)
        whole, unified = self._hardware.room(self.settings.memory), self._hardware.unified
        room = {each: min(max(size - held[each], 0), cap.get(each, size)) for each, size in whole.items()}
        home, cards = portion.home if portion else (), tuple(wish.gpus)
        if not wish.takes_all:
            cards = tuple(sorted(cards, key=lambda card: (card not in home, -room[card])))
        trusted = room if not wish.gpus or (context_only and library) else {}
        margin = {each: self._margin(each, model.args) for each in room}
        measure = partial(self._measure, room=room, trusted=trusted)
        fitter = Fitter(wish, measure, cards, room, margin, unified, portion.size if portion else None)
        fit = await fitter.fit()
        if models[name].mtp and tuning.may_use_mtp(fit.launch):
            fit = await fitter.with_mtp(fit)
        choices = _alternatives(fit, wish, cards)[: model.replicas if model.pinned else None]
        layouts = tuple(each.shares for each in choices)
        plan = Plan(name, model.replicas, layouts=layouts, home=home, unified=unified, advice=advice(wish))
        plan = replace(plan, headroom={card: margin[card] // 2 for card in cards})
        return with_lifetime(plan, model), tuple(each.launch for each in choices)

    async def _portion(self, name: str, wish: Wish, models: Mapping[str, Recipe]) -> Portion | None:
        """None for a model that has no company, or no choice to make."""
        settled = wish.explicit and len(wish.gpus) < 2
        if settled or (len(models) == 1 and models[name].settings.replicas == 1):
            return None
        found = await asyncio.gather(*(self._claim(each, models[each], bool(wish.gpus)) for each in models))
        claims = list(filter(None, found))
        whole, unified = self._hardware.room(self.settings.memory), self._hardware.unified
        overhead = {each: self._margin(each, ()) // 2 for each in whole}
        room = {each: min(size, whole[HOST]) if each in unified else size for each, size in whole.items()}
        room = {each: size - overhead[each] for each, size in room.items()}
        return (await asyncio.to_thread(allot, claims, room, overhead, self.settings.max_loaded)).get(name)

    async def _claim(self, name: str, recipe: Recipe, on_gpu: bool) -> Claim | None:
        """None for a model that is not here yet, that is broken, or that runs elsewhere."""
        model = recipe.settings
        try:
            wish = await self.wish(name, recipe)
            if bool(wish.gpus) != on_gpu:
                return None
            room = self._hardware.room(self.settings.memory)
            cards = list(wish.gpus) if wish.takes_all else sorted(wish.gpus, key=lambda each: -room[each])[:1]
            smallest = wish.on(cards, room, context=max(wish.floor, wish.least))
            shares = await self._measure(smallest, room, {} if on_gpu else room)
        except (GatewayError, OSError):
            return None
        apart = on_gpu and self._hardware.unified.isdisjoint(shares)
        least = sum((on_gpus(shares) if apart else shares).values())
        growth = footprint.cache_bytes(wish.launch) - footprint.cache_bytes(smallest)
        most = least + max(growth, wish.launch.context - smallest.context)
        return Claim(name, least, most, tuple(wish.gpus) or (HOST,), model.replicas, model.pinned)

    async def _measure(self, launch: Launch, room: Mapping[str, int], trusted: Mapping[str, int]) -> Shares:
        """The header's word is taken where it comes to a quarter of `trusted` at most."""
        total: Counter[str] = Counter()
        for part in filter(None, (launch, launch.of_draft())):
            sizes = footprint.guess(part)
            guessed = self._hardware.shares(part.build, sizes)
            if self._exact or any(size * 4 > trusted.get(name, 0) for name, size in guessed.items()):
                measured = await self._estimator.measure(_with_snapshots(part), self.settings.folder)
                if measured is None and flags.has(part.args, flags.OVERRIDE_TENSOR + flags.N_CPU_FFN):
                    for gpu in part.gpus:  # how much stays off the GPU shows only once it has loaded
                        sizes[gpu] = min(sizes[gpu], room[self._hardware.name(part.build, gpu)] * 3 // 4)
                sizes = measured or sizes
            total.update(sizes)
        total.update(footprint.projector_bytes(launch) + footprint.mtp_bytes(launch))
        return self._hardware.shares(launch.build, dict.fromkeys(launch.gpus, 0) | total)

    def _margin(self, device: str, args: tuple[str, ...]) -> int:
        """llama.cpp's own, unless the device is small."""
        if (given := flags.number(args, flags.FIT_MARGIN)) is not None:
            return given << 20
        return min(2 * OVERHEAD, self._hardware.devices[device].total // 8)


def _usable_context(launch: Launch, given: int, pooled: int, env: Mapping[str, str]) -> int:
    """A configured context, less what no request could fill."""
    card = launch.model.card
    if card.kind is not Kind.CHAT:
        return pooled * min(given, card.trained_context)  # past its positions, an encoder dies
    if re.search("(?i)rope|yarn", " ".join([*launch.args, *env])):
        return pooled * given  # scaled positions may reach further than the header says
    return min(pooled * given, launch.trained_context * (launch.slots if launch.shared_kv else 1))


def _with_snapshots(launch: Launch) -> Launch:
    """Under MTP a recurrent state is kept once more for each drafted token, as if there were more slots."""
    if not (launch.mtp and launch.model.shape.recurrent):
        return launch
    slots = launch.slots * (1 + tuning.MTP_DRAFTED)
    return replace(launch, slots=slots, shared_kv=True, context=launch.cache)


def _gpus(name: str, args: tuple[str, ...], build: Build) -> list[str]:
    chosen, listed = flags.value(args, flags.DEVICE), [device.name for device in build.devices]
    if chosen == "none" or flags.value(args, flags.GPU_LAYERS) == "0":
        return []
    for given in (chosen, flags.value(args, flags.DRAFT_DEVICE)):
        if unknown := set((given or "none").split(",")) - {"none", *listed}:
            found = ", ".join(listed) or "none"
            message = f"model '{name}' asks for device {min(unknown)}, and llama-server lists: {found}"
            raise GatewayError(Code.MODEL_UNAVAILABLE, message)
    return chosen.split(",") if chosen else [gpu.name for gpu in build.gpus]


def _shares_cache(model: ModelSettings, card: Card) -> bool:
    if flags.has(model.args, flags.SEPARATE_KV):
        return False
    if model.shared_kv is not None:
        return model.shared_kv
    return flags.has(model.args, flags.SHARED_KV) or (model.context is None and card.kind is Kind.CHAT)


def _alternatives(fit: Fit, wish: Wish, cards: tuple[str, ...]) -> list[Fit]:
    """The fit, and the same on each further set of as many cards."""
    count = len(fit.launch.gpus)
    if not count or flags.has(wish.launch.args, flags.DRAFT_DEVICE):
        return [fit]
    found = []
    for start in range(0, len(cards) - count + 1, count):
        moved = dict(zip(cards, cards[start : start + count], strict=False))
        launch = replace(fit.launch, gpus=tuple(wish.gpus[card] for card in moved.values()))
        found.append(Fit(launch, {moved.get(name, name): size for name, size in fit.shares.items()}))
    return found
