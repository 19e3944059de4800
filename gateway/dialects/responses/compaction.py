"""/v1/responses/compact: the model summarises a conversation, and the summary takes its place."""

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.conversation import SYSTEM_ROLES
from gateway.dialects.responses.history import SUMMARY, items

_ASK = (
    "Summarise this conversation for someone who must carry it on without seeing it: what was asked for, "
    "what has been done and learned, and what remains. Keep exact names, paths and figures. "
    "Write only the summary, and call no tool."
)


def asking(request: Json) -> Json:
    """The Responses request for the summary."""
    ask = {"role": "user", "content": _ASK}
    return request | {"input": [*items(request), ask], "stream": False, "tool_choice": "none", "text": None}


def compacted(request: Json, response: Json) -> Json:
    """Instructions and tools stay beside the summary."""
    summary = "".join(each["content"][0]["text"] for each in response["output"] if each["type"] == "message")
    if response["status"] != "completed" or not summary.strip():
        raise GatewayError(Code.GENERATION_FAILED, "the model did not finish a summary; compact earlier")
    kept = [each for each in items(request) if each.get("role") in SYSTEM_ROLES or each.get("tools")]
    own = response["id"].replace("resp_", "cmp_")
    output = [*kept, {"type": "compaction", "id": own, "encrypted_content": SUMMARY + summary}]
    about = {key: response[key] for key in ("id", "created_at", "usage")}
    return about | {"object": "response.compaction", "output": output}
