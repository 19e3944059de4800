"""Serves a model with `api: openai`, by making its server look like a llama-server that can do little.

`bodies` refuses what only llama.cpp could honour, and restates the rest in the fields that strict providers
take. `events` restates the server's stream as llama-server would have sent it, `vectors` its embeddings and
rankings, and `errors` its refusals as ours. `channel` puts them around each call, and keeps requests from a
server that has asked for a pause. So answers are relayed, verified and counted as any others are.
"""
