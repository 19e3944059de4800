"""Completion of a raw prompt: OpenAI's route, and llama.cpp's own /completion and /infill."""

import re
from collections.abc import Iterable
from typing import Any

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects import prompts
from gateway.dialects.answer import Carried, Channel, Piece
from gateway.dialects.base import Generative, Reading
from gateway.dialects.choices import ChoiceStream, by_index, carry_timings, count_choices, summed
from gateway.dialects.constraints import read_raw_constraints
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.framing import LLAMA


class _RawPrompt(Generative):
    """What the routes without a chat template share."""

    def read(self, body: Json) -> Reading:
        return self._read(body, body.get("prompt"), body.get("prompt"))

    def continued(self, body: Json, text: str, reasoning: str = "") -> Json | None:
        prompt = body.get("prompt") or ""
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return body | {"prompt": prompt + text}
        is_tokens = isinstance(prompt, list) and any(isinstance(part, int) for part in prompt)
        return body | {"prompt": [*prompt, text]} if is_tokens else None

    def _read(self, body: Json, prompt: Any, prefix: Any) -> Reading:
        found, media = prompts.read_prompts(prompt, "prompt")
        parts, ids, slots = prompts.blocks(prefix), prompts.token_ids(found), len(found) * count_choices(body)
        return Reading(*read_raw_constraints(body), found, parts, ids, media, slots=slots)


class Completions(_RawPrompt, ChoiceStream):
    api = "completions"
    path = "/v1/completions"
    object = "text_completion"

    def read(self, body: Json) -> Reading:
        optional(body, "stream_options", dict)
        for unsupported in ("echo", "suffix"):  # some builds ignore them in silence
            if body.get(unsupported):
                raise invalid(f"llama-server does not support `{unsupported}` on this route", unsupported)
        return super().read(without(body, "echo", "suffix"))

    def pieces(self, event: Json) -> list[Piece]:
        said = (each for each in event.get("choices") or () if each.get("text"))
        return [Piece(Channel.TEXT, each["text"], each.get("index", 0)) for each in said]

    def _content(self, chunks: list[Json]) -> Json:
        return {"text": "".join(chunk.get("text") or "" for chunk in chunks)}


class Native(_RawPrompt):
    api = "native"
    path = "/completion"
    framing = LLAMA
    notable = re.compile(rb'"stop": ?true|error":|\[DONE\]|data: null')

    def for_backend(self, body: Json) -> Json:
        # `response_fields` could remove the very field that marks the end, so `ending` applies it.
        return without(body, "response_fields") | {"stream": True}

    def pieces(self, event: Json) -> list[Piece]:
        return [Piece(Channel.TEXT, event["content"], event.get("index", 0))] if event.get("content") else []

    def is_closing(self, event: Json) -> bool:
        return event.get("stop") is True

    def finishes(self, closing: list[Json]) -> dict[int, bool]:
        return {event.get("index", 0): event.get("stop_type") == "limit" for event in closing}

    def usage(self, closing: list[Json], choices: int = 1) -> Usage:
        reports = [(at.get("tokens_evaluated", 0), None, at.get("tokens_predicted", 0), at) for at in closing]
        return summed(reports, choices)

    def generated(self, closing: list[Json]) -> dict[int, int]:
        return {event.get("index", 0): event.get("tokens_predicted", 0) for event in closing}

    def ending(self, closing: list[Json], body: Json, carried: Carried, cut: Iterable[int]) -> list[Json]:
        """A stop string needs no mark here: `stop_type` says "word" already."""
        for event in closing:
            if carried.generated:
                event["tokens_predicted"] += carried.generated
                event["tokens_evaluated"] -= carried.prefilled
                event["prompt"] = event.get("prompt", "").removesuffix(carried.text)
                carry_timings(event["timings"], carried)
            if settings := event.get("generation_settings"):
                settings["stream"] = bool(body.get("stream"))
        if body.get("stream") and (wanted := body.get("response_fields")):
            return [_select(event, [*wanted, "stop"]) for event in closing]
        return closing

    def assemble(self, events: list[Json], closing: list[Json], body: Json) -> Any:
        said = [event for event in (*events, *closing) if "prompt_progress" not in event]
        results = [_whole(each, body) for each in by_index(said)]
        return results[0] if len(results) == 1 else results


class Infill(Native):
    """Fill in the middle. llama-server clips the prefix, suffix and extra files to fit, as editors expect."""

    api = "infill"
    path = "/infill"

    def read(self, body: Json) -> Reading:
        for chunk in objects(body, "input_extra"):
            required(chunk, "text", str, "input_extra[]")
        sides = {key: body.get(key) for key in ("input_prefix", "input_suffix")}
        for key, side in sides.items():
            if not isinstance(side, str | list):
                raise invalid(f"`{key}` is required, as a string", key)
        prefix = [body.get("input_extra"), *sides.values()]
        ids = {key: side for key, side in sides.items() if isinstance(side, list)}
        return self._read(body, optional(body, "prompt", str) or "", prefix)._replace(token_ids=ids)

    def path_for(self, body: Json) -> str:
        return self.path if "input_prefix" in body else Native.path  # the gateway has built the prompt

    def continued(self, body: Json, text: str, reasoning: str = "") -> Json | None:
        return None  # the prompt lies before the suffix, so the model would not see its own text last


def _whole(events: list[Json], body: Json) -> Json:
    result = events[-1] | {"content": "".join(event.get("content") or "" for event in events)}
    if body.get("return_tokens"):
        result["tokens"] = [token for event in events for token in event.get("tokens") or ()]
    if probabilities := [entry for event in events for entry in event.get("completion_probabilities") or ()]:
        result["completion_probabilities"] = probabilities
    return _select(result, body["response_fields"]) if body.get("response_fields") else result


def _select(result: Json, paths: list[str]) -> Json:
    """The fields that `response_fields` names, such as `generation_settings/n_predict`."""
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
