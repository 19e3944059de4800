"""Writes the dashboards and alert rules into the chart, where the compose file reads them too."""

import json
import math
from pathlib import Path

import yaml

from deploy.monitoring.alerts import ALERTS
from deploy.monitoring.dashboards import DASHBOARDS

FOLDER = Path(__file__).parents[1] / "helm" / "llama-gateway" / "files"
_NOTICE = "Written by `python -m deploy.monitoring`; edit deploy/monitoring/."


def generate() -> dict[Path, str]:
    rules = {"groups": [{"name": "llama-gateway", "rules": [alert.as_rule() for alert in ALERTS]}]}
    files = {FOLDER / "alerts.yaml": f"# {_NOTICE}\n{yaml.safe_dump(rules, sort_keys=False, width=math.inf)}"}
    for dashboard in DASHBOARDS:
        content = {"description": _NOTICE} | dashboard.as_json()
        files[FOLDER / "dashboards" / f"{content['uid']}.json"] = json.dumps(content, indent=1) + "\n"
    return files


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text, encoding="utf-8")
        print(path)
