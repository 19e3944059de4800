"""Decides which of an answer's screening a request gets. What it has asked for is left alone."""

from collections.abc import Callable, Iterator
from functools import partial

from gateway.answer.screening.cycles import CycleWatch
from gateway.answer.screening.screen import Screen
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json
from gateway.dialects.conversation import text_of
from gateway.request.stages import Prepared


def is_repairable(request: Prepared) -> bool:
    """Whether it is one chat answer, on the node that writes it."""
    is_chat = request.dialect.templated and request.reading.slots == 1
    return is_chat and request.model.settings.repair and not request.settings.is_front


def is_free(request: Prepared) -> bool:
    """Whether nothing says what form the answer must have, or when it may end."""
    found = request.reading.constraints
    return not (found.grammar or found.output or found.must_call or request.body.get("ignore_eos"))


def screen_for(request: Prepared, traits: TemplateTraits, body: Json) -> Screen | None:
    """`body` is what the backend gets."""
    found = request.reading.constraints
    if not (found.may_call or traits.thought_end) or not is_repairable(request) or body.get("logprobs"):
        return None
    tools = {name: site.schema for name, site in found.tools.items()} if found.may_call else {}
    # After a prefill, the text may be the end of anything.
    sifts = is_free(request) and not request.reading.prefill and body.get("reasoning_format") != "none"
    screen = Screen(traits, tools, partial(given_texts, request), request.observation.repaired, sifts)
    if sifts and tools and traits.calls and traits.calls.is_bare and not traits.thought_end:
        screen.awaits_text = body.get("tool_choice") != "none"
    return screen


def watch_for(request: Prepared) -> Callable[[bytes], None] | None:
    """A schema may ask for text that repeats itself, but not for such a thought."""
    found = request.reading.constraints
    if is_repairable(request) and not (found.grammar or request.body.get("ignore_eos")):
        return CycleWatch(partial(given_texts, request), spares_text=bool(found.output)).feed
    return None


def given_texts(request: Prepared) -> Iterator[str]:
    """Those of the user and the tools, which the model may be repeating."""
    return (text_of(each) for each in request.reading.body["messages"] if each["role"] in ("user", "tool"))
