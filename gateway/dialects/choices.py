"""The stream that OpenAI's chat and text completions share: chunks with a list of choices."""

import re
from abc import abstractmethod
from collections.abc import Iterable

from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried
from gateway.dialects.base import Generative
from gateway.wire import sse


class ChoiceStream(Generative):
    # It starts at the colon, because a search for one literal first byte takes half the time.
    notable = re.compile(rb':(?:(?<=reason":) ?"|(?<="usage":) ?\{|(?<=error:)|(?<=error":)| ?\[DONE\])')
    terminator = sse.DONE
    object: str

    def for_backend(self, body: Json) -> Json:
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def is_closing(self, event: Json) -> bool:
        choices = event.get("choices")
        return any(choice.get("finish_reason") for choice in choices) if choices else "usage" in event

    def finishes(self, closing: list[Json], body: Json, n_ctx: int) -> dict[int, bool]:
        return {
            choice.get("index", 0): choice["finish_reason"] == "length"
            for choice in _choices(closing)
            if choice.get("finish_reason")
        }

    def usage(self, first: Json, closing: list[Json]) -> Usage:
        reports = [event for event in closing if event.get("usage")]
        if not reports:
            return Usage()
        usage, timings = reports[0]["usage"], reports[0].get("timings") or {}
        prompt = usage.get("prompt_tokens", 0)
        return Usage(
            prompt=prompt,
            cached=max(prompt - timings.get("prompt_n", prompt), 0),
            generated=sum(report["usage"].get("completion_tokens", 0) for report in reports),
            prompt_seconds=timings.get("prompt_ms", 0) / 1000,
        )

    def generated(self, closing: list[Json]) -> dict[int, int]:
        """A choice's usage comes with its last chunk, or directly after it."""
        counts, index = {}, 0
        for event in closing:
            index = event["choices"][0].get("index", 0) if event.get("choices") else index
            if usage := event.get("usage"):
                counts[index] = usage.get("completion_tokens", 0)
        return counts

    def ending(self, closing: list[Json], body: Json, carried: Carried, cut: Iterable[int]) -> list[Json]:
        for choice in _choices(closing):
            if choice.get("index", 0) in cut:
                choice["finish_reason"] = "length"
        _merge_usage(closing, count_choices(body))
        for event in closing if carried.generated else ():
            _carry(event, carried)
        if not body.get("stream") or (body.get("stream_options") or {}).get("include_usage"):
            return [event for event in closing if event.get("choices") or "usage" in event]
        kept: list[Json] = []
        for event in closing:  # without usage, llama-server puts the timings on the last choice
            if event.get("choices"):
                kept.append(event)
            elif kept and "timings" in event:
                kept[-1]["timings"] = event["timings"]
        return kept

    def assemble(self, events: list[Json], closing: list[Json], body: Json) -> Json:
        response: Json = {}
        by_index: dict[int, list[Json]] = {}
        for event in (*events, *closing):
            response |= event
            for choice in event.get("choices") or ():
                by_index.setdefault(choice.get("index", 0), []).append(choice)
        response.pop("prompt_progress", None)
        response["object"] = self.object
        response["choices"] = [self._whole_choice(by_index[index]) for index in sorted(by_index)]
        return response

    def _whole_choice(self, chunks: list[Json]) -> Json:
        whole = chunks[-1] | self._content(chunks)
        whole.pop("delta", None)
        if probabilities := [
            entry for chunk in chunks for entry in (chunk.get("logprobs") or {}).get("content", ())
        ]:
            whole["logprobs"] = {"content": probabilities}
        return whole

    @abstractmethod
    def _content(self, chunks: list[Json]) -> Json:
        """The fields of a whole choice that its chunks add up to."""


def count_choices(body: Json) -> int:
    return int(body.get("n_cmpl") or body.get("n") or 1)


def _choices(events: list[Json]) -> list[Json]:
    return [choice for event in events for choice in event.get("choices") or ()]


def _merge_usage(closing: list[Json], choices_per_prompt: int) -> None:
    """llama-server reports usage for each choice, and SDKs keep only the last report."""
    reports = [event for event in closing if event.get("usage")]
    if len(reports) > 1:
        parts = [event.pop("usage") for event in reports]
        prompt = sum(part["prompt_tokens"] for part in parts) // choices_per_prompt
        generated = sum(part["completion_tokens"] for part in parts)
        sums = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        reports[-1]["usage"] = parts[0] | sums


def _carry(event: Json, carried: Carried) -> None:
    if usage := event.get("usage"):
        usage["completion_tokens"] += carried.generated
        usage["prompt_tokens"] -= carried.prefilled
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        if details := usage.get("prompt_tokens_details"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
    if timings := event.get("timings"):
        carry_timings(timings, carried)


def carry_timings(timings: Json, carried: Carried) -> None:
    """Counts the carried tokens as generated, at the speed that this backend measured."""
    timings["predicted_n"] += carried.generated
    timings["predicted_ms"] += carried.generated * timings.get("predicted_per_token_ms", 0)
    timings["prompt_n"] = max(timings["prompt_n"] - carried.prefilled, 0)
