"""The HTTP side: routes, the checks that every request passes, and the console.

A module in `routes`, `ollama` or `ui` returns a list of `Route`s, and app.py hands them all to the `door`. A
handler takes a `Call`, and returns a response or raises GatewayError. It never checks a key or words an
error: the door does both. The OpenAPI document is made from the same list, so it cannot drift.
"""
