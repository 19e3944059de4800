"""What one replica can do, as learned from it when it loads. docs/builds.md says which build has what."""

from dataclasses import dataclass

from gateway.core.habits import Habits

_NO_HABITS = Habits()


@dataclass(frozen=True, slots=True)
class Capabilities:
    n_ctx: int  # tokens that one request may use
    slots: int
    n_vocab: int | None = None
    trained_context: int | None = None
    template_bytes: int = 0
    identity: str = ""  # of its build and vocabulary
    seed: int | None = None  # that it uses for a request without one, unless that is random
    vision: bool = False
    speculation: str = ""  # the kinds that the gateway has turned on, as `--spec-type` names them
    shared_kv: bool = False
    kv_tokens: int | None = None  # of a shared cache, if known. It may hold more than one request can use
    several_choices: bool = True
    habits: Habits = _NO_HABITS
    overflows_at: int | None = None  # where it refuses a prompt with its count; None if it cuts it

    # Faults that the gateway works around where one of these is false.
    streams_tool_calls: bool = True  # else it aborts when text that it has sent turns out to open a call
    flushes_at_end: bool = True  # else it drops, even at a natural end, text that might begin a stop string
    notices_early_hang_up: bool = True  # else it works on for a client that left before the first event
    writes_whole_responses: bool = True  # else each waits 40 ms for an acknowledgement on a used connection
    refuses_wrong_kind: bool = True  # else a chat aborts a reranker
    shares_kv_by_default: bool = True
