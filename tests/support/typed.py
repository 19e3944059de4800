"""Plays a backend's events through the relay and a dialect's mender, as the pipeline does."""

from gateway.dialects.answer import Carried
from gateway.pipeline.relay import Relay
from gateway.wire import sse


def encode(events):
    return b"".join(sse.encode(event, event["type"]) for event in events)


def play(dialect, body, events, carried=None, cut=(), n_ctx=1024):
    """What a streaming client gets, and what any other gets."""
    sent, mender = [], dialect.mender(body)
    relay = Relay(dialect, sent.append, 2**20)
    for event in events:
        relay.feed(encode([event]))
    assert dialect.finishes(relay.closing, body, n_ctx)
    closing = dialect.ending(relay.closing, body, carried or Carried(), cut)
    streamed = b"".join(map(mender.mend, [*sent, b"".join(map(dialect.encode, closing))]))
    assert dialect.mender(body).mend(streamed) == streamed, "a front would change what its node has sent"
    return sse.decode_all(streamed), dialect.assemble(sse.decode_all(b"".join(sent)), closing, body)
