"""Logs, metrics, traces and the records of recent requests.

Code that serves a request tells its `Observation` what happens, and knows nothing of who listens. The
`observer` keeps one `Record` for the request, and calls its sinks. To add a sink, subclass `Sink`, override
the events that it needs, and list it in app.py. No sink is given a prompt or an answer.
"""
