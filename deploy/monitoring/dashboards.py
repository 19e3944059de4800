"""The two dashboards: what clients see, and what serves them."""

from deploy.monitoring.grafana import Dashboard, Panel
from deploy.monitoring.promql import ENTRY, FAILED, REFUSED, SERVING, View

_ALL = View(('job="$job"',), "$__rate_interval")
_MODELS = _ALL.where('model=~"$model"')
_ENTRY, _SERVING = _MODELS.where(ENTRY), _MODELS.where(SERVING)
_MACHINES = _ALL.where(SERVING)
# Rare events read better as counts than as rates. Each role counts only what it saw or did itself.
_LATELY = View(_MODELS.matchers, "5m")


def _quantiles(view: View, name: str) -> dict[str, str]:
    return {f"{{{{model}}}} p{rank}": view.quantile(rank / 100, name, "model") for rank in (50, 95)}


def _in_five_minutes(title: str, name: str, label: str = "", description: str = "") -> Panel:
    labels = [each for each in ("role", "model", label) if each]
    legend = " ".join(f"{{{{{each}}}}}" for each in labels)
    return Panel(
        f"{title} in 5 min", "short", {legend: _LATELY.increase(name, ", ".join(labels))}, description
    )


def _traffic() -> Dashboard:
    requests, generated = "requests_total", "generated_tokens_total"
    failed = f"({_ENTRY.where(FAILED).rate(requests)} or vector(0)) / {_ENTRY.rate(requests)}"
    in_slots = (
        f"{_SERVING.rate('request_duration_seconds_sum', 'model')}"
        f" - {_SERVING.rate('queue_wait_seconds_sum', 'model')}"
    )
    cached, restored = (
        f"{_SERVING.rate(name, 'model')} / {_SERVING.rate('prompt_tokens_total', 'model')}"
        for name in ("cached_tokens_total", "prompt_cache_restored_tokens_total")
    )
    lookups = "verdict_cache_lookups_total"
    hits = _MACHINES.where('result="hit"').rate(lookups)
    return Dashboard(
        "traffic",
        (
            Panel("Requests", "reqps", {"": _ENTRY.rate(requests)}),
            Panel("Failed", "percentunit", {"": failed}, "Failures that are not the request's fault."),
            Panel("First token, p95", "s", {"": _SERVING.quantile(0.95, "time_to_first_token_seconds")}),
            Panel("Generated tokens/s", "short", {"": _ENTRY.rate(generated)}),
        ),
        {
            "Requests": (
                Panel(
                    "By model and API", "reqps", {"{{model}} {{api}}": _ENTRY.rate(requests, "model, api")}
                ),
                Panel(
                    "Refusals by reason", "reqps", {"{{code}}": _ENTRY.where(REFUSED).rate(requests, "code")}
                ),
                Panel(
                    "Failures by reason", "reqps", {"{{code}}": _ENTRY.where(FAILED).rate(requests, "code")}
                ),
            ),
            "Latency": (
                Panel("Time to first token", "s", _quantiles(_SERVING, "time_to_first_token_seconds")),
                Panel("Duration", "s", _quantiles(_ENTRY, "request_duration_seconds")),
                Panel("Queue wait", "s", _quantiles(_SERVING, "queue_wait_seconds"), "Loads included."),
            ),
            "Tokens per second": (
                Panel(
                    "By model",
                    "short",
                    {
                        "{{model}} generated": _ENTRY.rate(generated, "model"),
                        "{{model}} prompt": _ENTRY.rate("prompt_tokens_total", "model"),
                    },
                ),
                Panel("Generated, by key", "short", {"{{key}}": _ENTRY.rate(generated, "key")}),
                Panel(
                    "Generated, per request",
                    "short",
                    {"{{model}}": f"{_SERVING.rate(generated, 'model')} / ({in_slots}) > 0"},
                    "Over the time out of the queue, which includes reading the prompt.",
                ),
            ),
            "Prompt cache": (
                Panel(
                    "Prompt tokens from the cache",
                    "percentunit",
                    {"{{model}}": cached, "{{model}} from disk": restored},
                ),
                Panel(
                    "Prompts read anew, by reason",
                    "reqps",
                    {"{{reason}}": _SERVING.rate("prompt_cache_misses_total", "reason")},
                ),
                Panel(
                    "Time saved",
                    "percentunit",
                    {"{{model}}": _SERVING.rate("prompt_cache_saved_seconds_total", "model")},
                    "Seconds of reading that restores from disk spared, for each second.",
                ),
                Panel("Saved states", "bytes", {"{{instance}}": _MACHINES.series("prompt_cache_bytes")}),
            ),
            "Context and verdicts": (
                Panel("Context used", "percentunit", _quantiles(_SERVING, "context_used_ratio")),
                Panel(
                    "Verdict cache hits",
                    "percentunit",
                    {"hits": f"{hits} / {_MACHINES.rate(lookups)}"},
                    "Grammars and schemas that needed no new check.",
                ),
            ),
        },
    )


def _backends() -> Dashboard:
    ready = _SERVING.where('state="ready"')
    memory = {
        f"{{{{instance}}}} {{{{device}}}} {kind}": _MACHINES.where(f'kind="{kind}"').series(
            "device_memory_bytes"
        )
        for kind in ("reserved", "usable")
    }
    nodes = "max by (state) ({}) > 0".format(_ALL.where('role="front"').series("nodes"))
    busy, slots = (_SERVING.total(name, "model") for name in ("slots_busy", "slots"))
    return Dashboard(
        "backends",
        (
            Panel("Ready backends", "short", {"": ready.total("backends")}),
            Panel("Slots in use", "percentunit", {"": f"sum({busy}) / sum({slots})"}),
            Panel("Waiting", "short", {"": _SERVING.total("queue_depth")}),
            Panel("In quarantine", "short", {"": _MACHINES.total("quarantined_requests")}),
        ),
        {
            "Capacity": (
                Panel("Slots", "short", {"{{model}} busy": busy, "{{model}} total": slots}),
                Panel("Queue depth", "short", {"{{model}}": _SERVING.total("queue_depth", "model")}),
                Panel(
                    "GPU and host memory",
                    "bytes",
                    memory,
                    "What backends have reserved, and the most that they may.",
                ),
            ),
            "Faults": (
                _in_five_minutes("Crashes", "backend_restarts_total", "reason", "A front counts lost nodes."),
                _in_five_minutes("Retries", "retries_total", "reason"),
                _in_five_minutes("Resumes", "resumes_total", "method"),
                _in_five_minutes("Repairs", "repairs_total", "kind", "What was wrong with a model's turn."),
                _in_five_minutes("Quarantines", "quarantines_total"),
            ),
            "Life cycle": (
                Panel(
                    "Backends by state",
                    "short",
                    {"{{model}} {{state}}": f"{_SERVING.total('backends', 'model, state')} > 0"},
                ),
                _in_five_minutes("Loads", "backend_loads_total", "outcome"),
                _in_five_minutes("Evictions", "evictions_total"),
                Panel("Nodes by state", "short", {"{{state}}": nodes}, "Empty where there is no front."),
            ),
            "Gateway processes": (
                Panel("Requests in flight", "short", {"{{instance}}": _ALL.series("requests_in_flight")}),
                Panel(
                    "CPU",
                    "percentunit",
                    {"{{instance}}": _ALL.rate("process_cpu_seconds_total", "instance")},
                    "Of one core, which is all that a gateway can use. Backends are not included.",
                ),
                Panel("Memory", "bytes", {"{{instance}}": _ALL.series("process_resident_memory_bytes")}),
            ),
        },
    )


DASHBOARDS = (_traffic(), _backends())
