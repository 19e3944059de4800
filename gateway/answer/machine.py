"""The life of an answer, as a state machine without I/O.

Each state has a step, which awaits commands and returns an event. A step that raises ends the answer with
that error. Otherwise the one way out is ENDED, where the held ending is given to the client: so an answer has
exactly one ending, and none that was not verified.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from enum import StrEnum, auto

import orjson

from gateway.answer.attempt import Attempt, Ending
from gateway.answer.commands import OnBackend
from gateway.answer.resume import Resume
from gateway.answer.transcript import Transcript, choices
from gateway.answer.verification import verify
from gateway.core.errors import Code, GatewayError
from gateway.core.usage import Usage
from gateway.dialects.answer import Choice
from gateway.dialects.base import Generative
from gateway.dialects.choices import restate_cached
from gateway.dialects.constraints import conflict
from gateway.fleet.base import Lease
from gateway.promptcache.manager import SlotUse
from gateway.request.edits import prepared_body
from gateway.request.leasing import metering
from gateway.request.leasing.retry import Action, Failure, Policy, Setback, Tries
from gateway.request.stages import Prepared
from gateway.telemetry.observer import Incident
from gateway.wire import sse
from gateway.wire.headers import header_list


class State(StrEnum):
    WRITING = auto()  # a backend writes the answer from its start
    RESUMING = auto()  # a backend goes on from what the transcript has
    REPAIRING = auto()
    VERIFYING = auto()
    ENDED = auto()


class Event(StrEnum):
    FINISHED = auto()  # the backend has sent its ending
    LOST = auto()  # it failed, and the client has nothing yet
    INTERRUPTED = auto()  # it failed after the client had some, or the answer was paused
    REWRITTEN = auto()  # a repair has it go on under another request
    PASSED = auto()
    VIOLATED = auto()  # it breaks its constraint, and the client has nothing yet


TRANSITIONS = {
    (State.WRITING, Event.FINISHED): State.REPAIRING,
    (State.WRITING, Event.LOST): State.WRITING,
    (State.WRITING, Event.INTERRUPTED): State.RESUMING,
    (State.RESUMING, Event.FINISHED): State.REPAIRING,
    (State.RESUMING, Event.LOST): State.WRITING,
    (State.RESUMING, Event.INTERRUPTED): State.RESUMING,
    (State.REPAIRING, Event.REWRITTEN): State.RESUMING,
    (State.REPAIRING, Event.PASSED): State.VERIFYING,
    (State.VERIFYING, Event.VIOLATED): State.WRITING,
    (State.VERIFYING, Event.PASSED): State.ENDED,
}

# Looks at a finished answer. It may deliver events, or return the request under which the answer is to go on.
Repair = Callable[["Answer"], Awaitable[Prepared | None]]


class Answer:
    """One answer, over as many backends as it takes."""

    ending: Ending  # from FINISHED on

    def __init__(self, request: Prepared, policy: Policy, repairs: Sequence[Repair] = ()) -> None:
        assert isinstance(request.dialect, Generative)
        self.request, self.dialect, self.policy, self._repairs = request, request.dialect, policy, repairs
        self.state, self.transcript = State.WRITING, Transcript(request)
        self.turn: SlotUse | None = None  # at the slots, of the attempt that read the prompt
        self._cut: set[int] = set()  # the choices that the backend calls finished, and are not
        self._violations: list[Failure] = []
        self.repairs: list[str] = []  # the kinds under which it has gone on
        self._ask_anew(request, ahead=False)

    async def run(self) -> bytes:
        """The response, or nothing once the stream has been sent to its end."""
        while self.state is not State.ENDED:
            self.state = TRANSITIONS[self.state, await _STEPS[self.state](self)]
        return self._end()

    def said(self) -> dict[int, Choice]:
        """What each choice has said, sent or held."""
        return choices(self.dialect, [*self.transcript.events(), *self.ending.held, *self.ending.closing])

    def go_on(self, kind: str, **fields: object) -> Prepared:
        """For a repair to return: the request for more of this same answer, with these fields changed."""
        self.repairs.append(kind)
        self.request.observation.repaired(kind)
        return replace(self.request, body=self.request.body | fields)

    def finish_as(self, reason: str) -> None:
        """For a repair: the chat has ended naturally after all, or for another reason."""
        for choice in self.ending.closing[0]["choices"]:
            choice["finish_reason"] = reason
        self.ending = self.ending._replace(finishes={0: False}, flaw=None)

    async def _write(self) -> Event:
        request, transcript = self.request, self.transcript
        try:
            try:
                self.ending = await OnBackend(request, self._tries, self._attempt)
                return Event.FINISHED
            except Setback as setback:
                action = self._tries.after(setback, self.policy, request.reply.began, transcript.tokens())
        except BaseException as error:
            if transcript.begun or transcript.opening:
                request.observation.used(transcript.so_far())
            _explain(request, error)
            raise
        if action is not Action.RETRY:
            return Event.INTERRUPTED
        request.observation.incident(Incident("retry", "backend"))
        request.observation.used(transcript.so_far())
        self.transcript = Transcript(request)
        return Event.LOST

    async def _attempt(self, lease: Lease) -> Ending:
        request, action, observation = self.request, self._tries.action, self.request.observation
        opening = self.transcript.opening if action in (Action.CONTINUE, Action.RESUME) else None
        self.turn = self.turn if opening else lease.turn
        observation.attempted()
        attempt, failed = Attempt(request, self.dialect, lease, self.transcript), action is Action.RESUME
        self.transcript.hand_to(lease)
        resumes = self.state is State.RESUMING and (failed or self.transcript.begun)
        ending = await (Resume(attempt, failed).run() if resumes else attempt.begin())
        usage = ending.usage
        if opening and request.reading.slots == 1:  # what it found cached this time was its own work
            usage = usage._replace(cached=opening.cached)
            restate_cached(ending.closing, opening.cached, usage.prompt + ending.carried.prefilled)
        observation.used(usage, lease.backend.capabilities.n_ctx)
        if total := ending.closing[-1].pop(metering.FIELD, None):
            observation.count(Usage(*total))
        return ending

    async def _repair(self) -> Event:
        for repair in self._repairs:
            if rewritten := await repair(self):
                counted, goes_on = rewritten.observation.counted, rewritten.reading is self.request.reading
                self._ask_anew(rewritten)  # which drops what was held back
                if goes_on:
                    self._carry_over(counted)
                return Event.REWRITTEN
        return Event.PASSED

    def _carry_over(self, counted: Usage) -> None:
        """The same answer goes on, so its prompt and what is kept of it are not counted again."""
        self._tries.action = Action.CONTINUE
        self.transcript.opening = self.transcript.opening or counted._replace(generated=0)
        kept = sum(bool(self.dialect.pieces(each)) for each in self.transcript.events())
        self.request.observation.counted = counted._replace(generated=min(counted.generated, kept))

    async def _verify(self) -> Event:
        request = self.request
        try:
            self._cut = await verify(request, self.ending, self.said)
            return Event.PASSED
        except GatewayError as error:
            # A greedy answer would run out of tokens in the same way.
            repeats = request.body.get("temperature") == 0 and all(self.ending.finishes.values())
            if error.code is not Code.OUTPUT_VIOLATES_SCHEMA or repeats:
                raise
            self._violations.append(Failure.BAD_OUTPUT)
            if self.policy.decide(self._violations, request.reply.began) is Action.GIVE_UP:
                raise
        request.observation.incident(Incident("retry", "output"))
        self.transcript = Transcript(request := _varied(request))
        self._ask_anew(request)
        return Event.VIOLATED

    def _ask_anew(self, request: Prepared, ahead: bool = True) -> None:
        """`ahead` is for an answer that has had its turn in the queue."""
        demand = request.demand._replace(generated=self.transcript.tokens()) if ahead else request.demand
        self.request, self._tries = request, Tries(demand, ahead)
        request.observation.count_anew()

    def _end(self) -> bytes:
        request, dialect, ending = self.request, self.dialect, self.ending
        if (repaired := request.observation.record.repaired) and request.reply.send is None:
            request.reply.headers["X-Gateway-Repaired"] = header_list(repaired)
        if ending.plain is not None and not self._cut:
            return ending.plain
        closing = dialect.ending(ending.closing, request.body, ending.carried, self._cut)
        if ending.plain is not None:
            return orjson.dumps(closing if len(closing) > 1 else closing[0])
        if request.reply.send is None:
            events = [*self.transcript.events(), *ending.held]
            return orjson.dumps(dialect.assemble(events, closing, request.body))
        record = request.observation.record
        if request.sender.relayed and record.usage and record.total[:3] != record.usage[:3]:
            closing[-1][metering.FIELD] = [*record.total]
        request.reply.send(b"".join(map(sse.encode, (*ending.held, *closing))) + dialect.terminator)
        request.reply.began = True
        return b""


_STEPS = {
    State.WRITING: Answer._write,
    State.RESUMING: Answer._write,
    State.REPAIRING: Answer._repair,
    State.VERIFYING: Answer._verify,
}


def _varied(request: Prepared) -> Prepared:
    """For another try at the constraint: narrower schemas, and the next seed."""
    narrowed = replace(request, contract=request.contract and request.contract.narrowed())
    seed = ((request.body.get("seed") or 0) + 1) % 2**31
    return replace(
        narrowed, body=prepared_body(narrowed, request.reading, request.capabilities) | {"seed": seed}
    )


def _explain(request: Prepared, error: BaseException) -> None:
    """Raises a better error for one that the backend words poorly."""
    found, said = request.reading.constraints, error.message if isinstance(error, GatewayError) else ""
    if request.reading.prefill and found.output and "initialize samplers" in said:
        raise conflict(
            "a schema", "a prefill that does not begin an answer that it allows", "messages"
        ) from None
