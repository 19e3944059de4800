"""The first token of a long conversation's next turn, after another model has had the machine."""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.client import Answer, Broken, Client, chat
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.prose import prose
from gateway.core.types import Json
from tests.support.served import ONE_THREAD, Served

TOKENS, REPLY_TOKENS = 6000, 4
TURN_WORDS = 60  # on the CPU, llama.cpp's attention takes several times longer for a batch of under 64 tokens
CONTEXT = 8192
LAYERS = 6  # of the starter's 30, with which each of the six readings takes minutes
ROUNDS = 3
_HELLO = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Hi"}]


class Talk:
    def __init__(self, client: Client, model: str, tokens: int, seed: str) -> None:
        self._client, self._model, self._tokens = client, model, tokens
        self.history: list[Json] = [{"role": "system", "content": prose(tokens, seed)}]

    async def turn(self) -> Answer:
        text = f"{prose(TURN_WORDS, f'{self._model}{len(self.history)}')} Write a long story about that."
        self.history.append({"role": "user", "content": text})
        options = {"model": self._model, "temperature": 0, "stream_options": {"include_usage": True}}
        answer = await self._client.ask(chat(REPLY_TOKENS, history=self.history, **options))
        if (read := answer.usage["prompt_tokens"]) < self._tokens:
            raise Broken(f"a prompt of over {self._tokens} tokens was cut to {read}")
        self.history.append({"role": "assistant", "content": answer.text()})
        return answer


async def measure(scale: Scale) -> Result:
    starter, tokens = await peers.fetch_starter(), scale(TOKENS, 300)
    with tempfile.TemporaryDirectory() as scratch:
        models = peers.two_models(starter, Path(scratch, "models"), LAYERS)
        config = {
            "models": {
                file.stem: {"source": str(file), "context": CONTEXT, "slots": 1, "args": ONE_THREAD}
                for file in models
            },
            "max_loaded": 1,
            "prompt_cache": {"size": "2GiB", "dir": str(Path(scratch, "prompts"))},
            "timeouts": {"stall": 600},
        }
        with Served(config) as served:
            load, warm, ours, read = await _ours(served.url, tokens, scale(ROUNDS))
        with peers.swapping_router(starter, models, CONTEXT) as router:
            theirs = {"llama-server, router mode": await _theirs(router.url, tokens)}
        with peers.ollama(await peers.fetch_ollama(), models, CONTEXT) as ollama:
            theirs["Ollama"] = await _theirs(ollama.url, tokens)
    rows = [("llama-gateway", warm, ours), *((name, *times) for name, times in theirs.items())]
    figures = [
        Figure(
            "First token after a swap, against a load and 1.2 warm turns",
            ours / (load + 1.2 * warm),
            "x",
            "at most",
            1,
        ),
        *(
            Figure(f"First token after a swap: sooner than {name}", swapped / ours, "x", "at least", 10)
            for name, (_, swapped) in theirs.items()
        ),
    ]
    cells = [(name, number(before, "s"), number(after, "s")) for name, before, after in rows]
    note = f"A load takes the gateway {number(load, 's')}. "
    note += f"After a swap it read at most {number(100 * read, '%')} of a prompt."
    return Result(
        figures, [table((f"First token, at {tokens:,} tokens", "Warm", "After a swap"), cells), note]
    )


async def _ours(url: str, tokens: int, rounds: int) -> tuple[float, float, float, float]:
    """Medians of a load, a warm turn and a turn after a swap; and the most that such a turn read."""
    loads, warm, swapped = [], [], []
    async with Client(url) as client:
        talks = [Talk(client, model, tokens, model) for model in "ab"]
        for talk in talks:
            await talk.turn()
        for _ in range(rounds):
            for talk in talks:
                swapped.append(await talk.turn())
                warm.append((await talk.turn()).first_token)
            # The second of these is a bare load, with nothing to save or to restore.
            hellos = [await client.ask(chat(1, history=_HELLO, model=model)) for model in "ab"]
            loads.append(hellos[1].first_token)
            await talks[1].turn()  # so that the next swap has a conversation to save
    read = max(
        each.timings["prompt_n"] / (each.timings["prompt_n"] + each.timings["cache_n"]) for each in swapped
    )
    return median(loads), median(warm), median(each.first_token for each in swapped), read


async def _theirs(url: str, tokens: int) -> tuple[float, float]:
    """They keep nothing, so the other model's conversation can be short, and one swap is enough."""
    async with Client(url, reuse=False) as client:
        talk = Talk(client, "a", tokens, "a")
        await talk.turn()
        warm = await talk.turn()
        await Talk(client, "b", 10, "short").turn()
        return warm.first_token, (await talk.turn()).first_token
