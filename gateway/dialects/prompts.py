"""Raw prompts, in the forms that llama-server takes: a text, tokens, a mix, or a list of those."""

from typing import Any

import orjson

from gateway.core.errors import invalid
from gateway.dialects.base import SPECIAL_TOKENS, Prompt
from gateway.dialects.fields import check_most

MAX_INPUTS = 2048
PART_BYTES = 512


def read_prompts(value: Any, param: str) -> tuple[list[Prompt], list[str]]:
    """The prompts, and the media that come with them."""
    if value is None or value == []:
        raise invalid(f"`{param}` is required", param)
    several = isinstance(value, list) and not any(isinstance(part, int | float) for part in value)
    if several:
        check_most(len(value), MAX_INPUTS, "inputs", param)
    prompts, media = [], []
    for at, item in enumerate(value if several else [value]):
        name = f"{param}[{at}]" if several else param
        if isinstance(item, dict):
            data = item.get("multimodal_data")
            media += ["data:"] * (len(data) if isinstance(data, list) else bool(data))
            item = item.get("prompt_string")
        prompts.append(Prompt(name, _size(item, name) + SPECIAL_TOKENS, item))
    return prompts, media


def token_ids(prompts: list[Prompt]) -> dict[str, Any]:
    return {prompt.param: prompt.value for prompt in prompts if isinstance(prompt.value, list)}


def blocks(value: Any) -> list[bytes]:
    """Parts for prefix marks. The unfinished last block is left out, as the next prompt will extend it."""
    raw = orjson.dumps(value)
    return [raw[at : at + PART_BYTES] for at in range(0, len(raw) - PART_BYTES, PART_BYTES)] or [raw]


def _size(item: Any, param: str) -> int:
    if isinstance(item, str):
        return len(item.encode())
    if isinstance(item, list) and item and all(isinstance(part, str | int | float) for part in item):
        return sum(len(part.encode()) + 1 if isinstance(part, str) else 1 for part in item)
    raise invalid(f"`{param}` must be a string or a list of tokens", param)
