"""Why a prompt was read again. Each request leaves an outline, which the next turn is compared with."""

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

LOOK_BACK = 16  # messages from the end, among which the previous turn ended
GENERATION = 200_000  # checksums, after which the older of two generations of outlines is dropped
OUTLINE_WEIGHT = 100  # what an outline takes beside its checksums
REUSED = 0.9  # of the previous prompt; templates render its last lines anew


class Miss(NamedTuple):
    """Why a prompt was not served from the cache."""

    kind: str  # from a fixed list, so it may be a label
    reason: str


NEW = Miss("new", "a new conversation")
EVICTED = Miss("evicted", "evicted")
PARTLY = Miss("evicted", "its latest turns were evicted, or the template renders them differently now")
TOOLS = Miss("tools", "the tools changed")
SYSTEM = Miss("system", "the system prompt changed")
OPTIONS = Miss("options", "the reasoning effort or the template's arguments changed")
PROMPT = Miss("message", "the prompt changed")
DECLINED = Miss("declined", "the request has `cache_prompt: false`")
UNUSABLE = Miss("unusable", "its saved state was damaged, or the backend refused it")
NO_REWIND = Miss(
    "unusable", "the model cannot go back this far in its saved state, or its template has changed"
)


class RequestOutline(NamedTuple):
    """Checksums of a request's parts. A raw prompt has blocks for messages, and no `tools`."""

    tools: int | None
    options: int
    system: int  # how many of the messages open it as system messages
    messages: "array[int]"
    tokens: int

    @property
    def turns(self) -> Sequence[int]:
        return self.messages[self.system :]


class MissExplainer:
    """Explains a miss by comparing a request with the previous turn of its conversation."""

    def __init__(self) -> None:
        self._young: dict[Hashable, RequestOutline] = {}
        self._old: dict[Hashable, RequestOutline] = {}
        self._weight = 0

    def explain(self, scope: Hashable, outline: RequestOutline, cached: int) -> Miss | None:
        """None if all that could be reused was. The outline is kept for the next turn."""
        turns = outline.turns
        if not turns:
            return NEW
        reused = cached >= REUSED * outline.tokens
        miss = None if reused else why(self._before(scope, outline), outline, cached)
        young, opening = self._young, outline.messages[0]
        young[scope, turns[0]] = young[scope, turns[-1]] = young[scope, opening + turns[-1]] = outline
        self._weight += len(outline.messages) + OUTLINE_WEIGHT
        if self._weight > GENERATION:
            self._old, self._young, self._weight = self._young, {}, 0
        return miss

    def _before(self, scope: Hashable, outline: RequestOutline) -> RequestOutline | None:
        """The one with the most messages in common, if it shares at least half of its turns."""
        turns, opening = outline.turns, outline.messages[0]
        best, most, ours, latest = None, 0, set(outline.messages), turns[-LOOK_BACK:]
        for key in (turns[0], *latest, *(opening + each for each in latest)):
            if (found := self._young.get((scope, key)) or self._old.get((scope, key))) and found is not best:
                common, theirs = len(ours.intersection(found.messages)), set(found.turns)
                common += 2 * (found.messages[0] == opening)  # more than a twin that is one exchange ahead
                if common > most and 2 * len(ours & theirs) >= len(theirs):
                    best, most = found, common
        return best


def why(before: RequestOutline | None, now: RequestOutline, cached: int) -> Miss | None:
    if before is None:
        return NEW
    if cached >= REUSED * min(before.tokens, now.tokens):
        return None
    if before.tools != now.tools:
        return TOOLS
    for at, (old, new) in enumerate(zip(before.messages, now.messages, strict=False)):
        if old != new:
            if at < max(before.system, now.system):
                return SYSTEM
            return PROMPT if now.tools is None else Miss("message", f"message {at + 1} changed")
    if before.options != now.options:
        return OPTIONS
    return PARTLY if 2 * cached > before.tokens else EVICTED
