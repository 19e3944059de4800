"""A usual model with default settings: the gateway beside Ollama and a bare llama-server of its own build."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.client import CHAT, Answer, Broken, Client, chat, has_text
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.prose import prose
from gateway.library.models.header import read_card

GATEWAY, OLLAMA, BARE = "llama-gateway", "Ollama", "Bare llama-server"
PROSE_TOKENS, SHARED_TOKENS, REWRITE_TOKENS = 64, 40, 200
PROMPT_TOKENS, LONG_PROMPT_TOKENS = 300, 2000
TOPICS = ("a lighthouse keeper", "a mountain guide", "a night train", "an old orchard", "a lost letter")
FILE = '''\
import csv
from pathlib import Path


def load_orders(path: Path) -> list[dict]:
    """Read the orders of one day from a CSV file."""
    with path.open(newline="") as stream:
        return [row for row in csv.DictReader(stream) if row["status"] != "cancelled"]


def total_by_customer(orders: list[dict]) -> dict[str, float]:
    totals = {}
    for order in orders:
        amount = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] = totals.get(order["customer"], 0.0) + amount
    return totals


def print_report(totals: dict[str, float], limit: int = 10) -> None:
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for place, (customer, amount) in enumerate(ranked[:limit], start=1):
        print(f"{place:2}. {customer:30} {amount:10.2f}")


if __name__ == "__main__":
    print_report(total_by_customer(load_orders(Path("orders.csv"))))
'''
Samples = dict[str, list[float]]  # by server, one for each round


async def measure(scale: Scale, model: Path | None = None) -> Result:
    model, program = model or await peers.usual_model(), await peers.fetch_ollama()
    async with contextlib.AsyncExitStack() as stack:
        gateway, named = stack.enter_context(peers.default_gateway(model))
        servers = {
            GATEWAY: gateway,
            OLLAMA: stack.enter_context(peers.ollama(program, [named])),
            BARE: stack.enter_context(peers.bare_server(peers.server_of(gateway), model)),
        }
        clients = {
            name: await stack.enter_async_context(Client(each.url, reuse=False))
            for name, each in servers.items()
        }
        for client in clients.values():  # loads it, and brings its weights into memory
            await _story(client, 0, 8)
        async with clients[GATEWAY].http.get("/status") as response:
            (status,) = (await response.json())["models"]

        async def rounds(
            count: int, names: list[str], one: Callable[[Client, int], Awaitable[float]]
        ) -> Samples:
            """In alternating order, so that a machine that drifts favours nobody."""
            samples: Samples = {name: [] for name in names}
            for turn in range(scale(count)):
                for name in names[:: -1 if turn % 2 else 1]:
                    samples[name].append(await one(clients[name], turn))
            return samples

        gaps: dict[Client, list[float]] = {clients[GATEWAY]: [], clients[BARE]: []}

        async def beside(client: Client, turn: int) -> float:
            gap, rate = await _read_beside_a_stream(client, turn, scale(LONG_PROMPT_TOKENS, 200))
            gaps[client].append(gap)
            return rate

        three, to_ollama, to_bare = [OLLAMA, GATEWAY, BARE], [GATEWAY, OLLAMA], [GATEWAY, BARE]
        writing = await rounds(11, three, lambda to, turn: _write(to, turn, scale(PROSE_TOKENS, 16)))
        reading = await rounds(3, to_ollama, lambda to, turn: _read(to, turn, scale(PROMPT_TOKENS, 64)))
        rewriting = await rounds(3, to_ollama, lambda to, _: _rewrite(to, scale(REWRITE_TOKENS, 32)))
        four = await rounds(11, to_bare, lambda to, turn: _write_four(to, turn, scale(SHARED_TOKENS, 8)))
        long = await rounds(2, to_bare, beside)
    gap = {name: gaps[clients[name]] for name in to_bare}
    figures = [
        Figure("Writing, against Ollama", _ratio(writing, OLLAMA), "x", "at least", 1),
        Figure("Reading, against Ollama", _ratio(reading, OLLAMA), "x", "at least", 1.3),
        Figure("Rewriting a file, against Ollama", _ratio(rewriting, OLLAMA), "x", "at least", 1.7),
        Figure("Writing, against a bare server", _ratio(writing, BARE), "x", "at least", 0.97),
        Figure("Writing four streams, against a bare server", _ratio(four, BARE), "x", "at least", 0.97),
        Figure(
            "Longest gap beside a long prompt, against a bare server", _ratio(gap, BARE), "x", "at most", 0.1
        ),
        Figure("Reading that prompt, against a bare server", _ratio(long, BARE), "x", "at least", 0.85),
    ]
    columns = {"Writes": writing, "Reads": reading, "Rewrites": rewriting, "Four streams": four}
    columns |= {"Reads beside a stream": long, "Longest gap, s": gap}
    rows = [[name, *(_spread(each.get(name)) for each in columns.values())] for name in servers]
    engine = Path(status["engine"]).name  # the user's own server goes by its path
    note = (
        f"{model.name} ({read_card(model).quantization}), on engine {engine} with speculation "
        f"{status['speculation'] or 'off'}, and Ollama {peers.OLLAMA_VERSION}."
    )
    return Result(figures, [table(("Tokens a second", *columns), rows), note])


def _ratio(samples: Samples, other: str) -> float:
    return median(ours / theirs for ours, theirs in zip(samples[GATEWAY], samples[other], strict=True))


def _spread(samples: list[float] | None) -> str:
    return f"{number(median(samples))} ({number(min(samples))} to {number(max(samples))})" if samples else ""


def _ask(system: str, user: str, tokens: int, **sampling: object) -> bytes:
    """With a system message, or the servers' templates would each add their own."""
    history = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return chat(tokens, history=history, stream_options={"include_usage": True}, **sampling)


def _story_request(turn: int, tokens: int, topic: int) -> bytes:
    wish = f"Write a story of a thousand words about {TOPICS[topic % len(TOPICS)]}."
    return _ask("You are a novelist.", wish, tokens, temperature=0.7, seed=turn + 1, ignore_eos=True)


async def _story(client: Client, turn: int, tokens: int, topic: int = 0) -> Answer:
    answer = await client.ask(_story_request(turn, tokens, topic))
    answer.text()
    return answer


def _writing_rate(answer: Answer) -> float:
    return float(answer.usage["completion_tokens"] - 1) / (
        answer.arrivals[-1] - answer.sent - answer.first_token
    )


async def _write(client: Client, turn: int, tokens: int) -> float:
    return _writing_rate(await _story(client, turn, tokens, topic=turn))


async def _write_four(client: Client, turn: int, tokens: int) -> float:
    """From sending to the last token. From a first token on, streams that start sooner would seem slow."""
    answers = await asyncio.gather(*(_story(client, turn, tokens, topic) for topic in range(4)))
    start = min(each.sent for each in answers)
    written = sum(int(each.usage["completion_tokens"]) for each in answers)
    return written / (max(each.arrivals[-1] for each in answers) - start)


async def _read(client: Client, turn: int, tokens: int) -> float:
    """The text is new from its first word on, so no cache helps."""
    answer = await client.ask(_ask(prose(tokens, f"{tokens}/{turn}"), "Go on.", 1, temperature=0))
    if (read := int(answer.usage["prompt_tokens"])) < tokens:
        raise Broken(f"a prompt of over {tokens} tokens was cut to {read}")
    return read / (answer.arrivals[-1] - answer.sent)


async def _rewrite(client: Client, tokens: int) -> float:
    wish = f"```python\n{FILE}```\n\nRename `load_orders` to `read_orders`. Reply with the whole file."
    answer = await client.ask(_ask("You edit code.", wish, tokens, temperature=0))
    text = answer.text()
    if not any(line in text for line in FILE.splitlines() if line):
        raise Broken(f"the answer is not the file: {text[:200]!r}")
    return _writing_rate(answer)


async def _read_beside_a_stream(client: Client, turn: int, tokens: int) -> tuple[float, float]:
    """The stream's longest wait for text while another request's prompt is read, and the reading speed."""
    arrivals: list[float] = []
    reading: asyncio.Task[float] | None = None
    async with client.http.post(CHAT, data=_story_request(turn, 2000, turn)) as response:
        async for data in response.content.iter_any():
            if has_text(data):  # and is no ping
                arrivals.append(time.perf_counter())
                if reading and reading.done():
                    return max(later - earlier for earlier, later in pairwise(arrivals)), reading.result()
                reading = reading or asyncio.create_task(_read(client, turn, tokens))
    raise Broken(f"the stream ended before the prompt was read, with status {response.status}")
