"""The source of the dashboards and alert rules. `python -m deploy.monitoring` writes them into the chart."""
