"""The alert rules. Each has an entry under its name in docs/reference/alerts.md."""

from dataclasses import dataclass

from deploy.monitoring.promql import ENTRY, FAILED, SERVING, View
from gateway.core.types import Json

JOB = 'job="llama-gateway"'  # the chart puts its release's job in place of this text
_NOW, _LATELY = View((JOB,), "5m"), View((JOB,), "15m")
_ENTRY, _SERVING = _NOW.where(ENTRY), _NOW.where(SERVING)
_MODEL, _INSTANCE = "namespace, job, model", "namespace, job, instance"


@dataclass(frozen=True)
class Alert:
    name: str
    severity: str
    query: str
    lasting: str
    summary: str

    def as_rule(self) -> Json:
        name = f"LlamaGateway{self.name}"
        return {
            "alert": name,
            "expr": self.query,
            "for": self.lasting,
            "labels": {"severity": self.severity},
            "annotations": {"summary": self.summary, "runbook": f"docs/reference/alerts.md#{name.lower()}"},
        }


def _alerts() -> tuple[Alert, ...]:
    ready, replica = 'state="ready"', f"{_INSTANCE}, model"
    requests = _ENTRY.rate("requests_total", _MODEL)
    failures = _ENTRY.where(FAILED).rate("requests_total", _MODEL)
    failed_loads = _LATELY.where(SERVING, 'outcome="error"').increase("backend_loads_total", replica)
    return (
        Alert(
            "Absent",
            "critical",
            f"absent({_NOW.where(ENTRY).series('config_valid')})",
            "5m",
            "No gateway that takes clients' requests answers Prometheus.",
        ),
        Alert(
            "Down", "warning", f"up{{{JOB}}} == 0", "5m", "{{ $labels.instance }} does not answer Prometheus."
        ),
        Alert(
            "NoNodes",
            "critical",
            _NOW.where('role="front"', ready).total("nodes", _INSTANCE) + " == 0",
            "5m",
            "The front {{ $labels.instance }} has no ready node.",
        ),
        Alert(
            "RequestsFailing",
            "critical",
            f"{failures} / {requests} > 0.05",
            "5m",
            "Over 5% of the requests for {{ $labels.model }} fail through no fault of their own.",
        ),
        Alert(
            "QueueFull",
            "critical",
            _ENTRY.where('code="queue_full"').rate("requests_total", _MODEL) + " > 0",
            "10m",
            "Requests for {{ $labels.model }} are turned away because its queue is full.",
        ),
        Alert(
            "Backlog",
            "warning",
            f"{_SERVING.total('queue_depth', _MODEL)} > {_SERVING.total('slots', _MODEL)}",
            "10m",
            "More requests wait for {{ $labels.model }} than it has slots.",
        ),
        Alert(
            "SlowFirstToken",
            "warning",
            _SERVING.quantile(0.95, "time_to_first_token_seconds", _MODEL) + " > 30",
            "15m",
            "One request in twenty for {{ $labels.model }} waits over 30 s for its first token.",
        ),
        Alert(
            "BackendsCrashing",
            "warning",
            _LATELY.increase("backend_restarts_total", replica) + " > 2.5",
            "0m",
            "{{ $labels.instance }} lost a backend of {{ $labels.model }} three times in 15 minutes.",
        ),
        Alert(
            "LoadFailing",
            "warning",
            f"{failed_loads} > 0 unless {_SERVING.where(ready).total('backends', replica)} > 0",
            "5m",
            "{{ $labels.model }} does not load on {{ $labels.instance }}.",
        ),
        Alert(
            "RequestQuarantined",
            "warning",
            _LATELY.where(SERVING).increase("quarantines_total", _MODEL) + " > 0",
            "0m",
            "A request passed the checks and still took down backends of {{ $labels.model }}.",
        ),
        Alert(
            "ModelsThrashing",
            "warning",
            _LATELY.where(SERVING).increase("evictions_total", _INSTANCE) + " > 10",
            "15m",
            "{{ $labels.instance }} keeps unloading models to make room for others.",
        ),
        Alert(
            "ConfigInvalid",
            "warning",
            _NOW.series("config_valid") + " == 0",
            "5m",
            "{{ $labels.instance }} ignores a faulty config, and would not start with it.",
        ),
        Alert(
            "StateDown",
            "warning",
            _ENTRY.series("state_up") + " == 0",
            "5m",
            "{{ $labels.instance }} cannot write usage, and enforces budgets and rates alone.",
        ),
    )


ALERTS = _alerts()
