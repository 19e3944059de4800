"""nginx, LiteLLM and the gateway, side by side in front of a backend that has no model."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median, quantiles

from benchmarks import peers
from benchmarks.client import CHAT, OLLAMA_CHAT, Answer, Client, as_ollama, chat, checked
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.meter import Meter

NGINX, GATEWAY, LITELLM = "nginx", "llama-gateway", "LiteLLM"
ROUNDS = 5
AT_ONCE = 8
SMALL_TOKENS, LOOSE_LIMIT = 8, 1000  # as in an ordinary request, the answer might have been long
SMALL = {
    "plain": chat(LOOSE_LIMIT, stream=False, words=SMALL_TOKENS),
    "streamed": chat(LOOSE_LIMIT, words=SMALL_TOKENS),
}
STREAM_TOKENS = 400
PAUSE = 0.01


@dataclass(slots=True)
class Subject:
    """A peer under measurement, and its samples."""

    client: Client
    meter: Meter
    requests: int  # in one batch
    cpu: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    first_tokens: list[float] = field(default_factory=list)
    reads_per_token: list[float] = field(default_factory=list)

    def microseconds(self, kind: str) -> float:
        return median(self.cpu[kind]) * 1e6

    def first_token_ms(self, percentile: int) -> float:
        return quantiles(self.first_tokens, n=100, method="inclusive")[percentile - 1] * 1e3

    async def time_first_tokens(self) -> None:
        answers = checked(await self.client.ask_many(chat(1), max(self.requests // 3, 2)), 1)
        self.first_tokens += [answer.first_token for answer in answers]

    async def cost_requests(self, kind: str) -> None:
        batch = self.client.ask_many(SMALL[kind], self.requests, AT_ONCE)
        seconds, answers = await self.meter.cpu_of(batch)
        self.cpu[kind].append(seconds / len(checked(answers, SMALL_TOKENS)))

    async def cost_tokens(self, kind: str, tokens: int, path: str = CHAT) -> None:
        """Long streams less short ones, which leaves out what a request costs."""
        short, _ = await self._cost_streams(1, path)
        long, answers = await self._cost_streams(tokens, path)
        self.cpu[kind].append((long - short) / (AT_ONCE * (tokens - 1)))
        if path == CHAT:
            self.reads_per_token += [min(len(answer.reads) / tokens, 1) for answer in answers]

    async def _cost_streams(self, tokens: int, path: str) -> tuple[float, list[Answer]]:
        body = chat(tokens, PAUSE) if path == CHAT else as_ollama(chat(tokens, PAUSE))
        seconds, answers = await self.meter.cpu_of(self.client.ask_many(body, AT_ONCE, AT_ONCE, path))
        return seconds, checked(answers, tokens)


async def measure(scale: Scale) -> Result:
    key = f"sk-{secrets.token_hex(32)}"  # LiteLLM demands one, so the gateway checks one too
    async with contextlib.AsyncExitStack() as stack:

        async def subject(peer: peers.Peer, requests: int) -> Subject:
            client = await stack.enter_async_context(Client(peer.url, key=key))
            return Subject(client, peer.meter, scale(requests, AT_ONCE))

        backend = stack.enter_context(peers.modelless())
        served = stack.enter_context(peers.gateway_before(backend, key))
        direct = await subject(backend, 1200)
        proxies = {
            NGINX: await subject(stack.enter_context(peers.nginx([backend])), 1200),
            GATEWAY: await subject(peers.Peer(served.url, Meter(served.process.pid)), 1200),
            LITELLM: await subject(stack.enter_context(peers.litellm(backend, key)), 90),
        }
        for each in proxies.values():  # lazy imports and first connections are no part of the steady cost
            for request in SMALL.values():
                await each.client.ask_many(request, 2 * AT_ONCE, AT_ONCE)
        for _ in range(scale(ROUNDS)):
            await direct.time_first_tokens()
            for each in proxies.values():
                await each.time_first_tokens()
            for kind in SMALL:  # close together, since the machine's speed drifts
                for each in proxies.values():
                    await each.cost_requests(kind)
            for name, each in proxies.items():
                await each.cost_tokens("token", scale(STREAM_TOKENS, 150))
                if name == GATEWAY:
                    await each.cost_tokens("ollama", scale(STREAM_TOKENS, 150), OLLAMA_CHAT)
        await asyncio.sleep(0.2)
        return _result(direct, proxies, {name: each.meter.resident_mib() for name, each in proxies.items()})


def _result(direct: Subject, proxies: dict[str, Subject], memory: dict[str, float]) -> Result:
    def cpu(kind: str) -> dict[str, float]:
        return {name: each.microseconds(kind) for name, each in proxies.items()}

    def added(percentile: int) -> dict[str, float]:
        base = direct.first_token_ms(percentile)
        return {name: each.first_token_ms(percentile) - base for name, each in proxies.items()}

    plain, streamed, token = cpu("plain"), cpu("streamed"), cpu("token")
    ollama = proxies[GATEWAY].microseconds("ollama")
    rows = [
        _row("CPU per small request", plain, "µs"),
        _row("CPU per small request, streamed", streamed, "µs"),
        _row("CPU per streamed token", token, "µs"),
        _row("Added time to first token, median", added(50), "ms"),
        _row("Added time to first token, p99", added(99), "ms"),
        _row("Resident memory, idle after the run", memory, "MiB"),
    ]
    alone = ", ".join(f"{name} {median(each.reads_per_token):.0%}" for name, each in proxies.items())
    notes = (
        f"Direct, the first token takes {number(direct.first_token_ms(50), 'ms')} at the median and "
        f"{number(direct.first_token_ms(99), 'ms')} at p99. A token translated for Ollama's API costs the "
        f"gateway {number(ollama, 'µs')}. Tokens that reached the client in a read of their own: {alone}. "
        f"Versions: nginx {peers.nginx_version()}, LiteLLM {peers.LITELLM_VERSION}."
    )
    figures = [
        Figure("CPU per streamed token", token[GATEWAY], "µs", "at most", 90),
        Figure("CPU per small request", plain[GATEWAY], "µs", "at most", 1000),
        Figure("CPU per Ollama token, against pass-through", ollama / token[GATEWAY], "x", "at most", 1.5),
        Figure("Resident memory when idle", memory[GATEWAY], "MiB", "at most", 90),
    ]
    return Result(figures, [table(("", *proxies), rows), notes])


def _row(name: str, values: dict[str, float], unit: str) -> list[str]:
    return [name, *(number(value, unit) for value in values.values())]
