"""Where a request's events go: the log, the metrics and the journal."""

import structlog

from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observer import Incident, Record, Sink
from gateway.telemetry.summary import message_of, stages, status_of


class LogSink(Sink):
    def __init__(self) -> None:
        self._log = structlog.get_logger()

    def on_incident(self, record: Record, incident: Incident) -> None:
        about = {"request_id": record.id, "model": record.model}
        if incident.kind == "attempt_failed":
            self._log.info("attempt failed", **about, cause=incident.reason, detail=incident.detail)
        elif incident.kind == "quarantine":
            self._log.warning("request quarantined", **about, key=record.key)

    def on_end(self, record: Record) -> None:
        """Every request pays for this, and `round` costs four times the arithmetic that stands for it."""
        usage, error, cache = record.usage, record.error, record.cache
        prepare, load, queue, prompt, generation, stalled = stages(record, record.seconds)
        self._log.info(
            "request",
            request_id=record.id,
            route=record.route,
            model=record.model,
            key=record.key,
            client=record.client,
            forwarded_for=record.forwarded_for,
            status=status_of(record),
            code=record.outcome,
            message=error and message_of(error),
            seconds=round(record.seconds, 4),
            prepare_seconds=prepare * 1e4 // 1 / 1e4,
            load_seconds=load * 1e4 // 1 / 1e4,
            queue_seconds=queue * 1e4 // 1 / 1e4,
            prompt_seconds=prompt * 1e4 // 1 / 1e4,
            generation_seconds=generation * 1e4 // 1 / 1e4,
            stalled_seconds=stalled and round(stalled, 4),
            attempts=record.attempts,
            replica=record.replica,
            prompt_tokens=usage.prompt if usage else None,
            generated_tokens=usage.generated if usage else None,
            cached_tokens=cache.tokens,
            cache_source=cache.source,
            cache_reason=cache.reason,
            **({"repaired": list(record.repaired)} if record.repaired else {}),
        )


class MetricsSink(Sink):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._by_reason = {"retry": metrics.retries, "resume": metrics.resumes, "pause": metrics.pauses}

    def on_tokens(self, record: Record, prompt: int, cached: int, generated: int) -> None:
        metrics, labels = self._metrics, (record.model, record.account)
        metrics.prompt_tokens[labels] += prompt
        metrics.cached_tokens[labels] += cached
        metrics.generated_tokens[labels] += generated

    def on_incident(self, record: Record, incident: Incident) -> None:
        if counter := self._by_reason.get(incident.kind):
            counter.labels(record.model, incident.reason).inc()
        elif incident.kind == "fallback":
            self._metrics.fallbacks.labels(incident.detail, incident.reason).inc()
        elif incident.kind == "quarantine":
            self._metrics.quarantines.labels(record.model).inc()

    def on_end(self, record: Record) -> None:
        metrics, model, usage = self._metrics, record.model, record.usage
        metrics.requests[model, record.api, record.outcome] += 1
        if not record.attempts:
            return
        for kind in record.repaired:
            metrics.repairs.labels(model, kind).inc()
        metrics.duration.observe(model, record.seconds)
        metrics.queue_wait.observe(model, record.queue_wait)
        if record.first_token is not None:
            metrics.first_token.observe(model, record.first_token)
        if record.cache_miss:
            metrics.cache_misses[model, record.cache_miss] += 1
        if usage and record.n_ctx:
            metrics.context_used.observe(model, min((usage.prompt + usage.generated) / record.n_ctx, 1))


class JournalSink(Sink):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def on_end(self, record: Record) -> None:
        if (error := record.error) is None:
            return
        if record.api == "grammar" and error.status in (400, 422):
            return  # it is the verdict that a check asked for
        note = self._journal.note
        if record.account:
            note("refusal", record.model, error.code, message_of(error), record.key, record.identity)
        elif error.status in (401, 403):
            note("refusal", "", error.code, f"{record.route} from {record.client}: {error.message}")
