"""How much memory a model needs, and which devices give it."""

from collections.abc import Mapping

from gateway.core.model import Card, Kind

HOST = "CPU"
MAX_DEFAULT_CONTEXT = 32_768
MIN_DEFAULT_CONTEXT = 512
_BASE_BYTES = 64 * 2**20
_CHAT_BATCH = 512

Shares = dict[str, int]


def estimate(card: Card, context: int, slots: int) -> int:
    """Weights, KV cache and compute buffers. The first load replaces it with what was really taken."""
    if card.kind is Kind.CHAT:
        compute = _CHAT_BATCH * (card.n_vocab + 16 * card.embedding_length) * 4
    else:  # the whole input is one batch, with an attention mask of its length squared
        compute = context * (16 * card.embedding_length + context) * 4
    return _BASE_BYTES + card.file_bytes + card.kv_bytes_per_token * context * slots + compute


def default_context(card: Card, slots: int, usable: Mapping[str, int]) -> int:
    """The trained context, halved until it fits one device, or all of them if the model must be split."""
    smallest = min(card.trained_context, MIN_DEFAULT_CONTEXT)
    room = max(usable.values())
    if estimate(card, smallest, slots) > room:
        room = sum(usable.values())
    context = min(card.trained_context, MAX_DEFAULT_CONTEXT)
    while context > smallest and estimate(card, context, slots) > room:
        context = max(context // 2, smallest)
    return context


def place(need: int, free: Mapping[str, int], siblings: Mapping[str, int], split: bool) -> Shares | None:
    """Bytes to reserve on each device, or None if there is no room.

    `siblings` counts the model's replicas on each device: a new one goes where the fewest are.
    """
    whole = [name for name in free if free[name] >= need]
    if whole:
        return {min(whole, key=lambda name: (siblings.get(name, 0), -free[name])): need}
    if not split:
        return None
    chosen: Shares = {}
    for name in sorted(free, key=lambda name: -free[name]):
        chosen[name] = max(free[name], 0)
        if (room := sum(chosen.values())) >= need:
            return {device: need * bytes_free // room for device, bytes_free in chosen.items()}
    return None
