"""What /slots says about whether a server is getting anywhere."""

import contextlib
from typing import NamedTuple

import orjson

from gateway.core.types import Json


class Slots(NamedTuple):
    """A summary of one answer from /slots."""

    busy: bool = False
    counts: tuple[object, ...] = ()  # of each slot: its task, and how far that has come
    counts_prompt: bool = False
    reading: int = 0  # tokens of prompts in the batch at hand, where a build tells

    def stuck_since(self, before: "Slots | None") -> bool:
        """A build that counts the prompt may answer in the middle of a batch, even of one that never ends.

        Any other answers between batches only, so its answer is itself a sign of life.
        """
        return self.busy and self.counts_prompt and before is not None and before.counts == self.counts

    def worked_since(self, before: "Slots | None") -> bool:
        """Between two batches of a list of inputs, no slot may be busy. Only the task ids move."""
        moved = before is not None and before.counts != self.counts
        return moved or (self.busy and not self.stuck_since(before))


def read_slots(body: bytes) -> Slots | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        slots = orjson.loads(body)
        return Slots(
            any(slot["is_processing"] for slot in slots),
            tuple(map(_counts, slots)),
            any("n_prompt_tokens_processed" in slot for slot in slots),
            sum(_reading(slot) for slot in slots if slot["is_processing"]),
        )
    return None


def _reading(slot: Json) -> int:
    _, read, decoded = _counts(slot)
    done = sum(each for each in (read, decoded, slot.get("n_prompt_tokens_cache")) if isinstance(each, int))
    return max(int(slot.get("n_prompt_tokens", 0)) - done, 0)


def _counts(slot: Json) -> tuple[object, ...]:
    token = slot.get("next_token") or {}
    decoded = (token[0] if isinstance(token, list) else token).get("n_decoded")
    return slot.get("id_task"), slot.get("n_prompt_tokens_processed"), decoded
