"""Lays panels out as Grafana's dashboard JSON."""

from dataclasses import dataclass

from gateway.core.types import Json
from gateway.telemetry.metrics import PREFIX

GRID_WIDTH = 24
TAG = "llama-gateway"
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    queries: dict[str, str]  # by legend
    description: str = ""


@dataclass(frozen=True)
class Dashboard:
    name: str
    headline: tuple[Panel, ...]  # single figures, along the top
    rows: dict[str, tuple[Panel, ...]]  # graphs, by heading

    def as_json(self) -> Json:
        panels, top = _side_by_side(self.headline, "stat", 0, 4), 4
        for title, graphs in self.rows.items():
            place = {"x": 0, "y": top, "w": GRID_WIDTH, "h": 1}
            panels.append({"type": "row", "title": title, "gridPos": place})
            panels += _side_by_side(graphs, "timeseries", top + 1, 8)
            top += 9
        return {
            "uid": f"{TAG}-{self.name}",
            "title": f"llama-gateway / {self.name.capitalize()}",
            "tags": [TAG],
            "schemaVersion": 39,
            "graphTooltip": 1,
            "refresh": "30s",
            "time": {"from": "now-1h", "to": "now"},
            "links": [{"type": "dashboards", "tags": [TAG], "includeVars": True, "keepTime": True}],
            "templating": {"list": _variables()},
            "panels": [{"id": number, **panel} for number, panel in enumerate(panels, start=1)],
        }


def _side_by_side(panels: tuple[Panel, ...], kind: str, top: int, height: int) -> list[Json]:
    width = GRID_WIDTH // len(panels)
    return [
        {
            "type": kind,
            "title": panel.title,
            "description": panel.description,
            "gridPos": {"x": column * width, "y": top, "w": width, "h": height},
            "datasource": _SOURCE,
            "fieldConfig": {"defaults": {"unit": panel.unit, "min": 0}},
            "options": {"colorMode": "none"} if kind == "stat" else {"tooltip": {"mode": "multi"}},
            "targets": [
                {"refId": chr(ord("A") + number), "legendFormat": legend, "expr": query}
                for number, (legend, query) in enumerate(panel.queries.items())
            ],
        }
        for column, panel in enumerate(panels)
    ]


def _variables() -> list[Json]:
    looked_up = {"type": "query", "datasource": _SOURCE, "refresh": 2, "sort": 1}
    every = {
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    return [
        {"name": "datasource", "type": "datasource", "query": "prometheus"},
        {"name": "job", "query": f"label_values({PREFIX}_config_valid, job)", **looked_up},
        {
            "name": "model",
            "query": f'label_values({PREFIX}_slots{{job="$job"}}, model)',
            **looked_up,
            **every,
        },
    ]
