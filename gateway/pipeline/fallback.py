"""Sends a request that its model cannot take to the next in that model's `fallback`."""

from collections.abc import Callable, Iterator, Sequence

import structlog

from gateway.core.errors import Code, GatewayError
from gateway.dialects.base import Generative
from gateway.dialects.vectors import Embeddings, Rerank
from gateway.fleet.base import Fleet
from gateway.request.job import Job
from gateway.answer.naming import ANSWERED_BY
from gateway.pipeline.pipeline import Phase, Pipeline
from gateway.telemetry.observer import Incident
from gateway.wire.headers import header_list

log = structlog.get_logger()
CAUSES = (
    Code.MODEL_UNAVAILABLE,
    Code.QUEUE_FULL,
    Code.BACKEND_FAILED,
    Code.BACKEND_STALLED,
    Code.CONTEXT_LENGTH_EXCEEDED,
)


class WithFallbacks(Pipeline):
    """A front does this itself, since it knows the key and all the nodes."""

    def __init__(self, fleet: Fleet, phases: Sequence[Phase]) -> None:
        super().__init__(phases)
        self._fleet = fleet

    async def recover(self, job: Job, error: GatewayError) -> bytes:
        """If none can take it, the client gets the error of the model that it asked for."""
        request, observation = job.request, job.observation
        answers = isinstance(request.dialect, Generative | Embeddings | Rerank)
        if error.code not in CAUSES or job.output_began or request.sender.relayed or not answers:
            raise error
        first = observation.record.model or self._fleet.names().find(str(request.body.get("model"))) or ""
        for name in filter(job.allowed, _chain(first, self._fleet.fallback_of, {first})):
            _forget_headers(job.headers)
            job.headers[ANSWERED_BY] = header_list([name])
            again = request._replace(body=request.body | {"model": name})
            other = Job(again, job.settings, job.allowed, observation, job.headers, job.send)
            try:
                response = await self.run(other, recover=False)
            except GatewayError as refusal:
                if other.output_began:
                    raise
                observation.incident(Incident("attempt_failed", refusal.code, f"the fallback {name}"))
            else:
                return response
            finally:
                if other.output_began or other.response is not None:  # also if the client then leaves
                    observation.incident(Incident("fallback", error.code, first))
                    log.info(
                        "fell back", request_id=observation.record.id, model=first, to=name, cause=error.code
                    )
            _forget_headers(job.headers)
            observation.resolved(first)
        raise error


def _chain(name: str, fallbacks: Callable[[str], tuple[str, ...]], seen: set[str]) -> Iterator[str]:
    """Each fallback is followed by its own. Nodes that disagree may make a cycle."""
    for each in fallbacks(name):
        if each not in seen:
            seen.add(each)
            yield each
            yield from _chain(each, fallbacks, seen)


def _forget_headers(headers: dict[str, str]) -> None:
    """Those about what another model made of the request."""
    for name in [each for each in headers if each.lower().startswith("x-gateway-")]:
        if name != "X-Gateway-Dropped-Tools":
            del headers[name]
