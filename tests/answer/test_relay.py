from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.answer.holding import Holding
from gateway.answer.progress import PromptProgress
from gateway.answer.relay import Filters, Gatherer, Relay
from gateway.answer.splice import Splice
from gateway.core.usage import Usage
from gateway.dialects.chat import Chat
from gateway.wire import sse
from gateway.wire.spool import Spool
from tests.support.scripted import chunk, text, whole

TRICKY = st.sampled_from(['"error":', "data: [DONE]\n\n", '"finish_reason":"stop"', "}\n\n", "é", "\r"])
WORDS = st.lists(TRICKY | st.text(min_size=1, max_size=5), max_size=12)
SEEDED = settings(derandomize=True, deadline=None, max_examples=150)


def said(deliveries):
    return [piece.text for event in sse.decode_all(b"".join(deliveries)) for piece in Chat().pieces(event)]


@SEEDED
@given(WORDS, st.lists(st.integers(0, 2500)), st.booleans(), st.integers(0, 2500))
def test_only_whole_events_pass_however_the_bytes_arrive(words, cuts, crlf, end):
    raw = b": ping\n\n".join(whole(*words))
    raw = (raw.replace(b"\n", b"\r\n") if crlf else raw)[: end if end % 2 else None]
    deliveries = []
    relay = Relay(Chat(), deliveries.append, 2**20)
    edges = sorted({0, len(raw), *cuts})
    for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        relay.feed(raw[start:stop])
    assert all(each.endswith(b"\n\n") for each in deliveries)
    assert said(deliveries) == words[: len(said(deliveries))]
    assert not any(map(Chat().is_closing, sse.decode_all(b"".join(deliveries))))
    if relay.closing:
        assert said(deliveries) == words
    assert relay.closing or end % 2


@SEEDED
@given(WORDS, st.integers(0, 12), st.booleans())
def test_a_splice_neither_repeats_nor_loses_text(words, sent, replay):
    deliveries = text(*words[:sent])
    splice = Splice(Chat(), sse.decode_all(b"".join(deliveries)), replay)
    relay = Relay(Chat(), deliveries.append, 2**20, Filters(splice=splice))
    for event in whole(*(words if replay else words[sent:]), id="second"):
        relay.feed(event)
    assert said(deliveries) == words and splice.caught_up
    assert {event["id"] for event in sse.decode_all(b"".join(deliveries)) + relay.closing} == {"first"}


@SEEDED
@given(st.lists(st.none() | st.tuples(st.binary(min_size=1, max_size=4), st.integers(1, 9000))))
def test_a_spool_gives_back_what_it_was_given(steps):
    spool, added, taken = Spool(), b"", b""
    for step in steps:
        if step:
            spool.add(step[0] * step[1])
            added += step[0] * step[1]
        else:
            taken += spool.take()
    assert taken + b"".join(spool.blocks()) == added
    assert spool.size == len(added) - len(taken)


def test_a_gathered_answer_never_counts_its_ending_as_tokens():
    choices = [*[{"delta": {"content": "a"}}] * 5, {"delta": {}, "finish_reason": "stop"}]
    events = [*({"choices": [each]} for each in choices), {"choices": [], "usage": {}}]
    counted = []
    gatherer = Gatherer(Chat(), counted.append, 10_000, choices=1)
    for event in events:
        gatherer.feed(sse.encode(event))
    gatherer.read(Holding.NOTHING, None)
    assert sum(counted) == len(gatherer.passed) == 5


@SEEDED
@given(WORDS, st.lists(st.integers(0, 2500)), st.booleans())
def test_progress_is_read_and_taken_out_however_the_bytes_arrive(words, cuts, keeps):
    steps = [chunk(prompt_progress={"total": 9, "cache": 2, "processed": done}) for done in (2, 9)]
    raw, deliveries, told = b"".join([*steps, *whole(*words)]), [], []
    progress = PromptProgress(Relay(Chat(), deliveries.append, 2**20), told.append, 1, 1, keeps)
    for start, stop in pairwise(sorted({0, len(raw), *cuts})):
        progress.feed(raw[start:stop])
    assert (told, said(deliveries), progress.prompt_read) == ([Usage(9, 2)], words, True)
    assert b"".join(deliveries).count(b'"prompt_progress":') == 2 * keeps and progress.closing
