"""The bounds of a default context."""

from collections.abc import Mapping

from gateway.core.model import Card, Kind

MODEST = 32_768  # the most on the CPU, where a longer prompt takes too long to read
USEFUL = 4096  # below this, llama.cpp would rather move weights to the CPU
SMALLEST = 512


def largest_default(card: Card, slots: int, shared: bool, modest: bool) -> int:
    """Tokens of a shared cache or of each slot. A cache may be larger than what one request can use."""
    trained = card.trained_context
    if card.kind is not Kind.CHAT or (modest and trained > MODEST):
        return min(trained, MODEST)
    return max(trained, min(trained, MODEST) * slots) if shared else trained


def promised_default(card: Card, slots: int, usable: Mapping[str, int]) -> int:
    """What release 0.1 gave a request. No default is lower where that much fits."""
    smallest = min(card.trained_context, SMALLEST)
    room = max(usable.values())
    if promised_need(card, smallest, slots) > room:
        room = sum(usable.values())
    context = min(card.trained_context, MODEST)
    while context > smallest and promised_need(card, context, slots) > room:
        context = max(context // 2, smallest)
    return context


def promised_need(card: Card, context: int, slots: int) -> int:
    """What release 0.1 took a model to need."""
    if card.kind is Kind.CHAT:
        compute = 512 * (card.n_vocab + 16 * card.embedding_length) * 4
    else:
        compute = context * (16 * card.embedding_length + context) * 4
    return 64 * 2**20 + card.file_bytes + card.kv_bytes_per_token * context * slots + compute
