"""Checks the triggers of a lazy grammar.

llama.cpp runs each pattern through std::regex, a backtracking matcher, on the whole text after every token.
When one fires, it feeds the matched text to the grammar, and aborts if the grammar does not take it.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from gateway.checks import regex
from gateway.checks.gbnf.matcher import Matcher
from gateway.checks.gbnf.parser import NOT_IN_C_STRING, parse
from gateway.checks.gbnf.patterns import backtracks, read_pattern
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json

MAX_TRIGGERS = 256
MAX_LENGTH = 1000  # of one trigger; std::regex recurses as it compiles and as it matches
MAX_PRESERVED = 1024
_PART = "\ufffd"  # how the backend spells a part of a character
_MAX_STATES = 20_000  # std::regex writes counts out, and throws at 100,000 states


class TriggerKind(IntEnum):
    TOKEN = 0
    WORD = 1
    PATTERN = 2
    FULL_PATTERN = 3


@dataclass(frozen=True, slots=True)
class Trigger:
    kind: TriggerKind
    value: str
    token: int | None = None


def read_triggers(body: Json, n_vocab: int | None) -> tuple[Trigger, ...]:
    """The triggers that will be in force. Raises `invalid_request` for fields of the wrong shape."""
    lazy = body.get("grammar_lazy")
    if not isinstance(lazy, bool | None):
        raise invalid("grammar_lazy must be true or false.", "grammar_lazy")
    preserved = _read_list(body, "preserved_tokens", MAX_PRESERVED)
    if not all(isinstance(word, str) and len(word) <= MAX_LENGTH for word in preserved):
        raise invalid(f"preserved_tokens holds strings of up to {MAX_LENGTH} characters.", "preserved_tokens")
    entries = _read_list(body, "grammar_triggers", MAX_TRIGGERS)
    triggers = tuple(_read_trigger(entry, n_vocab) for entry in entries)
    if lazy and not triggers and body.get("grammar"):
        raise _bad("A lazy grammar without a trigger never applies. Add one, or remove grammar_lazy.")
    return triggers if lazy else ()


def check_triggers(triggers: tuple[Trigger, ...], grammar: str) -> list[str]:
    """Raises unless each trigger is safe to run, and starts text that the grammar takes.

    Returns those texts. A token terminal matches none of them, unless the caller has spelled it out.
    """
    matcher = Matcher(parse(grammar)) if grammar else None
    found = []
    for trigger in triggers:
        openings = [trigger.value] if trigger.kind <= TriggerKind.WORD else _check_pattern(trigger.value)
        for opening in openings:
            found.append(opening)
            mismatch = matcher and matcher.mismatch(opening)
            if mismatch and mismatch.position < len(opening):
                raise _unsafe(
                    trigger.value,
                    f"starts the grammar on {opening[:60]!r}, where llama.cpp would abort:"
                    f" {mismatch.message}. Begin the grammar with the text that the trigger matches.",
                )
    return list(dict.fromkeys(found))


def overruns(openings: list[str], grammar: str, pieces: list[str]) -> list[int]:
    """The tokens that could complete a trigger and run on into text that the grammar rejects.

    The grammar is not yet in force when such a token is sampled, but is then made to accept it.
    """
    matcher = Matcher(parse(grammar))

    @cache
    def rejected(text: str) -> bool:
        mismatch = matcher.mismatch(text)
        return mismatch is not None and mismatch.position < len(text)

    found = set()
    for opening in openings:
        tails = tuple(opening[at:] for at in range(1, len(opening)))
        if not opening.isascii():  # a token may start inside a character
            tails += tuple(_PART + tail for tail in (*tails, ""))
        for token, piece in enumerate(pieces):
            if opening in piece or piece.startswith(tails):
                rests = [piece[len(tail) :] for tail in tails if piece.startswith(tail)]
                if any(rest and rejected(opening + rest) for rest in [*rests, piece.partition(opening)[2]]):
                    found.add(token)
    return sorted(found)


def _read_list(body: Json, name: str, limit: int) -> list[object]:
    value = body.get(name)
    if value is not None and (not isinstance(value, list) or len(value) > limit):
        raise invalid(f"{name} must be a list of up to {limit} entries.", name)
    return value or []


def _read_trigger(entry: object, n_vocab: int | None) -> Trigger:
    if not isinstance(entry, dict) or type(entry.get("type")) is not int or not 0 <= entry["type"] <= 3:
        raise _bad('A trigger has a "type": 0 (token), 1 (word), 2 (pattern) or 3 (full pattern).')
    kind, value, token = TriggerKind(entry["type"]), entry.get("value"), entry.get("token")
    if not isinstance(value, str) or not 0 < len(value) <= MAX_LENGTH or NOT_IN_C_STRING.search(value):
        raise _bad(f'A trigger has a "value": text of 1 to {MAX_LENGTH} characters, without NUL.')
    if kind is not TriggerKind.TOKEN:
        return Trigger(kind, value)
    if type(token) is not int or not 0 <= token < (n_vocab or 2**31):
        raise _bad('A token trigger has a "token": an id in the model\'s vocabulary.')
    return Trigger(kind, value, token)


def _check_pattern(pattern: str) -> list[str]:
    """Refuses a pattern that std::regex rejects or is slow on. Returns texts that it may fire on."""
    try:
        whole = read_pattern(regex.read(pattern))
    except (regex.InvalidPattern, regex.TooComplex) as error:
        raise _bad(f"The trigger pattern {pattern[:60]!r} is not valid: {error}.") from None
    if whole.states > _MAX_STATES:
        raise _unsafe(pattern, "has counts too large for std::regex. Lower them.")
    if backtracks(whole):
        raise _unsafe(
            pattern, "can backtrack for too long. Make each repetition end at a distinct character."
        )
    if not all(sample.text for sample in whole.samples):
        raise _unsafe(pattern, "matches the empty text, so it fires on any token. Remove grammar_lazy.")
    return [sample.text[sample.capture or 0 :] for sample in whole.samples]


def _bad(message: str) -> GatewayError:
    return invalid(message, "grammar_triggers")


def _unsafe(value: str, problem: str) -> GatewayError:
    return GatewayError(
        Code.UNSAFE_GRAMMAR, f"The trigger {value[:60]!r} {problem}", param="grammar_triggers"
    )
