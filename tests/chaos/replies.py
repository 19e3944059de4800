"""Reads a reply of any of the gateway's APIs, streamed or not, down to what the soak checks."""

import json
from dataclasses import dataclass

from tests.support.answers import Answer


@dataclass
class Reply:
    status: int
    text: str = ""
    arguments: str = ""  # of a tool call
    cut: bool = False
    ended: bool = False  # its last event is the one that its API ends with, or an error
    error: object = None
    last: object = None


def read_reply(path, status, content_type, content):
    streamed = "event-stream" in content_type or "ndjson" in content_type
    lines = content.decode().split("\n") if streamed else [content.decode()]
    lines = [line.removeprefix("data: ") for line in lines if line and not line.startswith((":", "event:"))]
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    reply = Reply(status, last=events[-1] if events else {})
    if status != 200 or reply.last.get("error") or reply.last.get("type") in ("error", "response.failed"):
        reply.error, reply.ended = reply.last.get("error") or reply.last, True
    elif events:
        read = {"/v1/messages": _anthropic, "/v1/responses": _responses}.get(path, _openai)
        (_ollama if path.startswith("/api/") else read)(reply, events)
        reply.ended |= not streamed or (read is _openai and lines[-1] == "[DONE]")
    return reply


def _openai(reply, events):
    answer = Answer(reply.status)
    for event in events:
        answer.take(event)
    reply.text, reply.cut, reply.ended = answer.text, answer.finish == "length", answer.done
    reply.arguments = "".join(arguments for _, arguments in answer.calls.values())


def _anthropic(reply, events):
    for event in events:
        for part in event.get("content") or [event.get("delta") or {}]:
            reply.text += part.get("text", "")
            reply.arguments += json.dumps(part["input"]) if "input" in part else part.get("partial_json", "")
        reply.cut |= event.get("delta", event).get("stop_reason") == "max_tokens"
    reply.ended = reply.last.get("type") == "message_stop"


def _responses(reply, events):
    whole = reply.last.get("response", reply.last)
    for event in events:
        reply.text += event["delta"] if event.get("type") == "response.output_text.delta" else ""
    for item in reply.last.get("output") or ():
        reply.text += "".join(part.get("text", "") for part in item.get("content") or ())
    reply.cut = whole.get("status") == "incomplete"
    reply.ended = reply.last.get("type") in ("response.completed", "response.incomplete")


def _ollama(reply, events):
    for event in events:
        reply.text += event.get("response") or event.get("message", {}).get("content") or ""
    reply.cut, reply.ended = reply.last.get("done_reason") == "length", reply.last.get("done") is True
