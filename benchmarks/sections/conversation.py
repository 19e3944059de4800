"""What the gateway adds to the next turn of a 100,000-token conversation."""

from statistics import median

from benchmarks import peers
from benchmarks.client import Answer, Client, chat
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.prose import prose
from gateway.core.types import Json

MESSAGES = 400
MESSAGE_WORDS = 245
CONTEXT = 131_072
TURNS = 15


async def measure(scale: Scale) -> Result:
    history = [_message(at, MESSAGE_WORDS) for at in range(2 * scale(MESSAGES // 2) + 1)]
    direct: list[Answer] = []
    through: list[Answer] = []
    with (
        peers.llama_server(await peers.fetch_starter()) as tokenizer,
        peers.modelless(scale(CONTEXT, 2048), tokenizer.url) as backend,
        peers.gateway_before(backend) as served,
    ):
        async with Client(backend.url) as to_backend, Client(served.url) as to_gateway:
            for _ in range(1 + scale(TURNS, 3)):
                for client, answers in ((to_backend, direct), (to_gateway, through)):
                    answers.append(await client.ask(chat(1, history=history)))
                    answers[-1].check(1)
                history += [_message(len(history) + step, 30) for step in range(2)]
    added = [_around(ours) - _around(base) for ours, base in zip(through, direct, strict=True)]
    baseline = median(answer.first_token for answer in direct) * 1e3
    next_turn = median(added[1:])
    rows = [
        ("Tokens in the first prompt", f"{direct[0].timings['cache_n'] + direct[0].timings['prompt_n']:,}"),
        ("Time to first token, direct", number(baseline, "ms")),
        ("Added to a next turn, median", number(next_turn, "ms")),
        ("Added to a next turn, as a share", number(100 * next_turn / baseline, "%")),
        ("Added to a conversation that the gateway has not seen", number(added[0], "ms")),
    ]
    allowed = max(round(baseline / 20, 1), 10)
    figure = Figure(
        "Added to the next turn of 100,000 tokens (5% or 10 ms)", next_turn, "ms", "at most", allowed
    )
    return Result([figure], [table(("", "Measured"), rows)])


def _message(at: int, words: int) -> Json:
    return {"role": "assistant" if at % 2 else "user", "content": prose(words, at)}


def _around(answer: Answer) -> float:
    """Milliseconds to the first token, less the backend's work on it, which varies more than the rest."""
    return float(answer.first_token * 1e3 - answer.timings["prompt_ms"])
