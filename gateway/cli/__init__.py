"""The `llama-gateway` command. `main` parses the arguments, and each subcommand has a module.

A command that reports on a running gateway asks it over HTTP (`remote`). One that needs models loaded starts
a gateway in its own process, so that it sees what `serve` would do.
"""
