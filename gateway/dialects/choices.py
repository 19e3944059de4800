"""The stream that OpenAI's chat and text completions share: chunks with a list of choices."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried
from gateway.dialects.base import Generative
from gateway.wire import sse

_NO_TIMINGS: Json = {}
Report = tuple[int, int | None, int, Json]  # tokens of the prompt, cached (if told) and generated; the event


class ChoiceStream(Generative):
    # It starts at the colon, because a search for one literal first byte takes half the time.
    notable = re.compile(
        rb':(?:(?<=data:) null|(?<=reason":) ?"|(?<="usage":) ?\{|(?<=_calls":)|(?<=error":)| ?\[DONE\])'
    )
    terminator = sse.DONE
    object: str

    def for_backend(self, body: Json) -> Json:
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def is_closing(self, event: Json) -> bool:
        if not (choices := event.get("choices")):
            return "usage" in event
        return bool(choices[0].get("finish_reason"))  # a chunk is about one choice

    def finishes(self, closing: list[Json]) -> dict[int, bool]:
        return {
            choice.get("index", 0): choice["finish_reason"] == "length"
            for event in closing
            for choice in event.get("choices") or ()
            if choice.get("finish_reason")
        }

    def usage(self, closing: list[Json], choices: int = 1) -> Usage:
        return summed([_report(event) for event in closing if event.get("usage")], choices)

    def generated(self, closing: list[Json]) -> dict[int, int]:
        """A choice's usage comes with its last chunk, or directly after it."""
        counts, index = {}, 0
        for event in closing:
            index = event["choices"][0].get("index", 0) if event.get("choices") else index
            if usage := event.get("usage"):
                counts[index] = usage.get("completion_tokens", 0)
        return counts

    def ending(self, closing: list[Json], body: Json, carried: Carried, cut: Iterable[int]) -> list[Json]:
        for choice in _choices(closing) if cut else ():
            if choice.get("index", 0) in cut:
                choice["finish_reason"] = "length"
        _merge_usage(closing, body)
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
        for event in events[:1] + closing:
            response |= event
        chunks = _choices(events + closing)
        response.pop("prompt_progress", None)
        response["object"] = self.object
        several = len(_choices(closing)) > 1
        response["choices"] = list(map(self._whole_choice, by_index(chunks) if several else [chunks]))
        return response

    def _whole_choice(self, chunks: list[Json]) -> Json:
        whole = chunks[-1] | self._content(chunks)
        whole.pop("delta", None)
        scored = [chunk["logprobs"] for chunk in chunks if "logprobs" in chunk]
        if scored and (entries := [entry for each in scored if each for entry in each.get("content", ())]):
            whole["logprobs"] = {"content": entries}
        return whole

    @abstractmethod
    def _content(self, chunks: list[Json]) -> Json:
        """The fields of a whole choice that its chunks add up to."""


def summed(reports: Sequence[Report], choices: int) -> Usage:
    """Each choice has a report, in which its prompt appears again. A node has merged them into one."""
    prompt = cached = generated = 0
    timings = _NO_TIMINGS
    for read, reused, made, event in reversed(reports):
        timings = event.get("timings") or _NO_TIMINGS
        cached += max(read - timings.get("prompt_n", read), 0) if reused is None else reused
        prompt, generated = prompt + read, generated + made
    repeats = choices if len(reports) > 1 else 1
    seconds = timings.get("prompt_ms", 0) / 1000, timings.get("predicted_ms", 0) / 1000
    return Usage(prompt // repeats, cached // repeats, generated, *seconds)


def restate_cached(closing: list[Json], cached: int, prompt: int) -> None:
    for event in closing:
        if details := (event.get("usage") or {}).get("prompt_tokens_details"):
            details["cached_tokens"] = cached
        if timings := event.get("timings"):
            timings |= {"cache_n": cached, "prompt_n": prompt - cached}


def _report(event: Json) -> Report:
    usage = event["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return usage.get("prompt_tokens", 0), cached, usage.get("completion_tokens", 0), event


def count_choices(body: Json) -> int:
    return int(body.get("n_cmpl") or body.get("n") or 1)


def _choices(events: list[Json]) -> list[Json]:
    return [choice for event in events for choice in event.get("choices") or ()]


def by_index(chunks: list[Json]) -> list[list[Json]]:
    found: defaultdict[int, list[Json]] = defaultdict(list)
    for chunk in chunks:
        found[chunk.get("index", 0)].append(chunk)
    return [found[index] for index in sorted(found)]


def _merge_usage(closing: list[Json], body: Json) -> None:
    """llama-server reports usage for each choice, and SDKs keep only the last report."""
    reports = [event for event in closing if event.get("usage")]
    if len(reports) > 1:
        prompt, cached, generated, *_ = summed(list(map(_report, reports)), count_choices(body))
        sums = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        parts = [event.pop("usage") for event in reports]
        reports[-1]["usage"] = parts[0] | sums | {"prompt_tokens_details": {"cached_tokens": cached}}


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
