"""Goes on with an answer that a backend left unfinished.

What the client has had becomes a prefill, and a constraint becomes the grammar of what may still follow.
Half a tool call is spelt as the template would, and is a prefill too.
Where that cannot be done, the request is replayed and compared with what was sent.
"""

import contextlib

import orjson

from gateway.answer.attempt import Attempt, Ending
from gateway.answer.commands import Ask, Check
from gateway.answer.splice import ArgumentSplice, CallSplice, Diverged, Splice
from gateway.answer.transcript import choices
from gateway.core.edits import without
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Carried, Choice
from gateway.dialects.base import CARRIED
from gateway.dialects.translation import tool_call
from gateway.telemetry.observer import Incident

SHORT_REPLAY = 256  # tokens that are worth generating again, to keep a greedy answer exactly as it was
LONGEST_PREAMBLE = 1024  # tokens of text that may still turn out to announce a call
# A budget forces the end of a thought, which a grammar for the text would forbid.
_REPLACED_BY_GRAMMAR = ("response_format", "json_schema", "thinking_budget_tokens", "reasoning_budget_tokens")
_MARK, _CLOSERS = "vicuna9x", ('"}', '"]}', '"}}', '"}]}')  # a long call is nearly always amid a string


def _is_json(text: str) -> bool:
    try:
        return bool(orjson.loads(text))
    except orjson.JSONDecodeError:
        return False


def _remainder(grammar: str, text: str) -> Check[str | None]:
    return Check(lambda checker: checker.grammars.remainder(grammar, text))


class Resume:
    """Picks the first way that can go on with an answer: a prefill, or else a replay."""

    def __init__(self, attempt: Attempt, after_failure: bool) -> None:
        self._attempt, self._request = attempt, attempt.request
        self._after_failure = after_failure  # else it was paused or changed, and a replay is the last resort
        self._sent = attempt.transcript.events()

    async def run(self) -> Ending:
        attempt = self._attempt
        said = choices(attempt.dialect, self._sent)[0]
        if repeats := attempt.transcript.repeats:  # they would only lead the model back into the loop
            said.thoughts[-repeats:] = [""] * len(said.thoughts[-repeats:])
        if said.calls:
            with contextlib.suppress(Diverged):
                if ending := await self._continue_call(said):
                    return ending
        if body := await self._continued(said):
            prefilled = await attempt.count(said.reasoning) + await attempt.count(said.text)
            repeatable = self._after_failure and body.get("temperature") == 0
            if repeatable and prefilled < len(said.thoughts) + len(said.fragments) <= SHORT_REPLAY:
                # As a prefill, the text would merge into tokens that the model never wrote.
                with contextlib.suppress(Diverged):
                    return await self._replay()
            try:
                if self._may_announce_a_call(said):
                    with contextlib.suppress(Diverged):
                        return await self._from_end_of_thought(said)
                return await self._prefill(body, said, prefilled)
            except GatewayError as error:
                # Some templates take no prefill, a prefill may fill the context, and a node checks grammars.
                refused = error.status == 400 or error.code is Code.UNSAFE_GRAMMAR
                if not refused or len(attempt.transcript.events()) != len(self._sent):
                    raise
        if not (self._after_failure or said.text or said.calls):
            # A changed request would not repeat its reasoning, so the client gets both.
            return await attempt.stream(self._request.body, Splice(attempt.dialect, self._sent, replay=False))
        try:
            return await self._replay()
        except Diverged:
            message = "the backend failed in mid-answer, and a replay did not repeat what had been sent"
            raise GatewayError(Code.BACKEND_FAILED, message) from None

    async def _continue_call(self, said: Choice) -> Ending | None:
        """The template spells the half call, closed after a mark. What precedes the mark is the prefill."""
        attempt, body, traits = (
            self._attempt,
            self._request.body,
            self._attempt.lease.backend.capabilities.traits,
        )
        *whole, half = [call.arguments for call in said.calls]
        closed = next(filter(_is_json, (half + _MARK + closers for closers in _CLOSERS)), None)
        if not (
            closed and traits.calls and traits.calls_after_text and traits.continues(bool(said.thoughts))
        ):
            return None
        texts = zip(said.calls, [*whole, closed], strict=True)
        calls = [tool_call(f"call{at:05}", call.name, text) for at, (call, text) in enumerate(texts)]
        history = [
            {"role": "user", "content": _MARK},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        history += [{"role": "tool", "tool_call_id": each["id"], "content": "-"} for each in calls]
        try:
            prompt = await Ask("/apply-template", {"messages": history, "tools": body["tools"]})
            turn = prompt["prompt"].split(_MARK)[1]
            opening = [
                each
                for each in traits.calls.opening
                if each not in (traits.thought_start, traits.thought_end)
            ]
            spelt = turn[turn.index((*opening, "{")[0]) :]
        except (GatewayError, LookupError, ValueError):
            return None
        if not (continued := attempt.dialect.continued(body, said.text + spelt, said.reasoning)):
            return None
        written = Choice([said.text + spelt], thoughts=said.thoughts)
        splice = ArgumentSplice(attempt.dialect, self._sent, said.calls)
        prefilled = await attempt.count(said.reasoning + written.text)
        return await self._prefill(continued | {"echo": True}, written, prefilled, splice)

    def _may_announce_a_call(self, said: Choice) -> bool:
        """And as a prefill the text would be a final answer, which no call can follow."""
        reading, traits = self._request.reading, self._attempt.lease.backend.capabilities.traits
        open_turn = reading.constraints.may_call and not (reading.prefill or reading.constraints.output)
        return open_turn and not traits.calls_after_text and 0 < len(said.fragments) <= LONGEST_PREAMBLE

    async def _from_end_of_thought(self, said: Choice) -> Ending:
        """Raises Diverged, with nothing sent, if the model neither repeats its text nor calls a tool."""
        attempt, body = self._attempt, self._request.body
        splice = CallSplice(attempt.dialect, self._sent, len(said.fragments) + SHORT_REPLAY)
        thought = Choice(thoughts=said.thoughts)
        if continued := said.thoughts and attempt.dialect.continued(body, "", said.reasoning):
            return await self._prefill(continued, thought, await attempt.count(said.reasoning), splice)
        self._note("replay")
        return await attempt.stream(body, splice)

    async def _continued(self, said: Choice) -> Json | None:
        """The request for the rest of the answer, if there can be one."""
        request, dialect = self._request, self._attempt.dialect
        if (
            not self._attempt.lease.backend.capabilities.llama_cpp
            or request.reading.slots > 1
            or said.calls
            or not (said.text or said.thoughts)
            or request.body.get("grammar_lazy")
        ):
            return None
        if dialect.templated and not self._attempt.lease.backend.capabilities.traits.continues(
            bool(said.thoughts)
        ):
            return None
        body, found = dialect.continued(request.body, said.text, said.reasoning), request.reading.constraints
        if body and self._attempt.transcript.thought_is_over:
            body = body | {"continue_final_message": "content"}
        if body is None or not (found.grammar or (found.output and said.text)):
            return body
        if found.grammar:
            rest = None if said.thoughts else await _remainder(request.body["grammar"], said.text)
        else:
            rest = await self._rest_of_schema((request.reading.prefill + said.text).lstrip())
        if rest is None:
            return None
        body = without(body, *_REPLACED_BY_GRAMMAR) | {"grammar": rest}
        return body | {"tool_choice": "none"} if body.get("tools") else body

    async def _rest_of_schema(self, text: str) -> str | None:
        """The backend says what grammar it makes of a schema."""
        body = self._request.body
        schema = (
            body["json_schema"] if "json_schema" in body else body["response_format"]["json_schema"]["schema"]
        )
        probe = {"prompt": "Hi", "n_predict": 1, "json_schema": schema, "cache_prompt": False}
        answer = await Ask("/completion", probe)
        grammar = (answer.get("generation_settings") or {}).get("grammar")
        return await _remainder(grammar, text) if grammar else None

    async def _replay(self) -> Ending:
        self._note("replay")
        return await self._attempt.stream(
            self._request.body, Splice(self._attempt.dialect, self._sent, replay=True)
        )

    async def _prefill(
        self, body: Json, said: Choice, prefilled: int, splice: Splice | None = None
    ) -> Ending:
        dialect = self._attempt.dialect
        generated, limit = max(prefilled, len(said.thoughts) + len(said.fragments)), dialect.max_tokens(body)
        spent = limit is not None and generated >= limit
        if limit is not None:
            body = body | {key: max(limit - generated, 1) for key in dialect.limit_keys if key in body}
            generated = min(generated, limit - 1)
        self._note("prefill")
        splice = splice or Splice(dialect, self._sent, replay=False, mute=spent)
        return await self._attempt.stream(
            body | {CARRIED: generated}, splice, Carried(said.reasoning + said.text, generated, prefilled)
        )

    def _note(self, method: str) -> None:
        if self._after_failure:
            self._request.observation.incident(Incident("resume", method))
