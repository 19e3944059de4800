"""Asks llama.cpp's own estimator, `llama-fit-params`, what a launch would take."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import structlog
from cachetools import TTLCache

from gateway.backend.process import output_of
from gateway.config import flags
from gateway.core.errors import GatewayError
from gateway.library.answers import ProbeCache
from gateway.placement import footprint, tuning
from gateway.placement.command import Launch
from gateway.placement.place import HOST

log = structlog.get_logger()
_ROW = re.compile(r"^(\w+) (\d+) (\d+) (\d+) *$", re.MULTILINE)  # device, weights, cache, compute
# It knows these, but they have no bearing on memory, and some would write a file or open a connection.
_BESIDE_THE_POINT = re.compile(r"log|verbos|thread|fit|rpc|token|help|list|^-(v|lv|t|tb|h|hft|s|n)$")
Rows = dict[str, tuple[int, ...]]


def _program(folder: Path) -> list[object]:
    """The container image has it only as a command of `llama`."""
    if (folder / "llama-fit-params").is_file():
        return [folder / "llama-fit-params"]
    return [folder / "llama", "fit-params"] if (folder / "llama").is_file() else []


class Estimator:
    def __init__(self, answers: ProbeCache) -> None:
        self._answers = answers
        self._recent: TTLCache[str, str] = TTLCache(1024, 60)  # also the failures, which may pass
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._turns = asyncio.Semaphore(3)

    async def measure(self, launch: Launch, folder: Path) -> Counter[str] | None:
        """Bytes on each device, without the draft and the projector. None if the build cannot say."""
        if not (program := _program(launch.build.engine.server.resolve().parent)):
            return None
        text = await self._ask([*program, "--help"], launch, folder, lambda text: "--model" in text)
        if "--fit-print" not in text:
            return None
        known = flags.in_help(text.partition("----- sampling")[0])
        given = [group for group in flags.grouped(launch.args) if group[0] in known]
        command = [*program, "--fit-print", "on", "--model", launch.model.path, "--ctx-size", launch.cache]
        command += launch.batching()
        command += [word for group in given if not _BESIDE_THE_POINT.search(group[0]) for word in group]
        command += launch.placement()

        async def rows(*more: object) -> Rows:
            answer = await self._ask([*command, *more], launch, folder, _ROW.search, launch.model.identity)
            return {name: tuple(int(size) << 20 for size in sizes) for name, *sizes in _ROW.findall(answer)}

        if launch.shared_kv and launch.slots > 1:
            # It has no --kv-unified. One sequence takes as much, with a window as wide as all the slots'.
            window, architecture = launch.model.shape.window * launch.slots, launch.model.card.architecture
            widened = ["--override-kv", f"{architecture}.attention.sliding_window=int:{window}"]
            found = await rows(*widened if window else ())
            cached = sum(sizes[1] for sizes in found.values())
            if found and abs(cached - footprint.cache_bytes(launch)) > cached // 50 + (len(found) << 20):
                # It holds more than the header shows, such as a recurrent state, which each slot has.
                for name, (_, cache, _) in (await rows("--parallel", launch.slots)).items():
                    found[name] = found[name][0], max(found[name][1], cache), found[name][2]
        else:
            found = await rows("--parallel", launch.slots)
        if not found or found.keys() - {"Host", *launch.gpus}:
            return None
        found = {HOST if name == "Host" else name: sizes for name, sizes in found.items()}
        total = Counter({name: sum(sizes) for name, sizes in found.items()})
        if outputs := tuning.outputs(launch):  # the estimator has room for those of a whole batch
            total -= footprint.unused_logits(launch, outputs, {name: row[2] for name, row in found.items()})
        return total

    async def _ask(
        self,
        command: Sequence[object],
        launch: Launch,
        folder: Path,
        sound: Callable[[str], object],
        about: str = "",
    ) -> str:
        build = launch.build
        devices = [(device.name, device.description) for device in build.devices] if about else []
        question = repr([build.engine.identity, build.env, devices, about, *map(str, command)])
        async with self._asking.setdefault(question, asyncio.Lock()):
            if (recent := self._recent.get(question)) is not None:
                return recent
            if not sound(answer := self._answers.get(question) or ""):
                async with self._turns:
                    try:
                        answer = await output_of(command, build.env, folder)
                    except GatewayError:
                        answer = ""
                if sound(answer):
                    self._answers.put(question, answer)
                else:
                    log.warning("llama-fit-params gave no answer, so the header is used", model=launch.name)
            self._recent[question] = answer
            return answer
