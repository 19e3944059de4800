"""The `llama-gateway` command. Its help is also docs/reference/commands.md."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvloop

from gateway.app import withhold_keys
from gateway.cli import (
    bench,
    check,
    check_gpu,
    connect,
    engine,
    importing,
    keys,
    library,
    logs,
    plan,
    pull,
    status,
    usage,
)
from gateway.cli.agents import AGENTS
from gateway.cli.serving import descriptors, serve
from gateway.config.load import ENV_PREFIX, ConfigError, Sources, check_exposure, check_guarded
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.telemetry.logs import configure_logs

_MODEL = "a GGUF file, hf:owner/repo[:quant], ollama:NAME, or a model's name"
# The arguments that several commands take.
_SHARED: dict[str, Json] = {
    "--json": {"action": "store_true", "help": "print JSON"},
    "--url": {"help": "where the gateway listens (default: from the config, or http://127.0.0.1:8080)"},
    "models": {"nargs": "*", "metavar": "MODEL", "help": _MODEL},
    "name": {"metavar": "MODEL"},
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="llama-gateway", description="A gateway for llama.cpp servers.")
    parser.add_argument("--version", action="version", version=version("llama-gateway"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, *shared: str, under: Any = commands) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = under.add_parser(name, help=text, description=text)
        usual = os.environ.get(ENV_PREFIX + "CONFIG") or None
        sub.add_argument("--config", type=Path, metavar="FILE", default=usual, help="the YAML configuration")
        for argument in shared:
            sub.add_argument(argument, **_SHARED[argument])
        return sub

    text = "Serve, and preload each MODEL. With no config and no MODEL, serve a starter model."
    sub = command("serve", text, "models")
    sub.add_argument("--host", help="the address to listen on (default 127.0.0.1)")
    sub.add_argument("--port", help="the port to listen on (default 8080)")
    sub.add_argument("--allow-keyless", action="store_true", help="listen beyond loopback without keys")

    text = "Check a configuration, and name each fault with its fix."
    sub = commands.add_parser("check-config", help=text, description=text)
    sub.add_argument("config", type=Path, metavar="FILE")

    text = "Print a config from another program's, with a comment for what it lacks. Changes no file."
    sub = commands.add_parser("import", help=text, description=text)
    sub.add_argument("tool", choices=importing.TOOLS, type=str.lower)
    sub.add_argument("path", nargs="?", type=Path, metavar="PATH", help="its config, or Ollama's store")

    sub = command("check", "Check a grammar or a JSON Schema. Exits with 1 if it, or a sample, is refused.")
    sub.add_argument("file", type=Path, metavar="FILE", help="a schema if it ends in .json or starts with {")
    sub.add_argument("--model", help=f"whose build and vocabulary judge a grammar: {_MODEL}")
    sub.add_argument(
        "--sample", action="append", default=[], metavar="TEXT", help="a text to test; repeatable"
    )

    command("pull", "Fetch llama.cpp and models ahead of time; by default all that are configured.", "models")
    command("models", "List the models that are configured, added or only on disk.", "--json", "--url")
    command(
        "rm", "Remove an added model, or a source that no model uses, and free its files.", "name", "--url"
    )

    sub = command("usage", "Show tokens by key, model and day. A key is found as for `status`.", "--url")
    sub.add_argument("--since", metavar="7d", help="a duration or a date (default: all that is kept)")
    add = partial(sub.add_mutually_exclusive_group().add_argument, dest="form", action="store_const")
    add("--json", const="json", help="print JSON")
    add("--csv", const="csv", help="print CSV")

    text = "Show the log of a model's running and failed backends. Needs an admin's key."
    sub = command("logs", text, "name", "--url")
    sub.add_argument("--lines", type=int, default=100, metavar="N", help="of each backend (default 100)")

    command(
        "plan", "Show where each model would go, and with what context. Loads nothing.", "--json", "models"
    )

    sub = command(
        "check-gpu", "Load, swap, split and kill a model on this machine's GPUs, and check the sums."
    )
    sub.add_argument("model", nargs="?", metavar="MODEL", help=f"by default the starter model: {_MODEL}")

    text = "Measure a model's speed as the gateway runs it, and say what would raise it."
    sub = command("bench", text, "--json")
    sub.add_argument("model", nargs="?", metavar="MODEL", help=f"by default the first chat model: {_MODEL}")

    text = f"Show a running gateway. A key is read from {ENV_PREFIX}KEY or the config."
    command("status", text, "--url", "--json")

    text = "Print the settings that point a coding agent at the gateway. Changes no file."
    sub = command("connect", text, "--url")
    sub.add_argument("agent", choices=AGENTS, type=str.lower)
    sub.add_argument("--model", dest="served", metavar="NAME", help="the model to use, if several take tools")

    sub = commands.add_parser("keys", help="Make, list and revoke API keys.")
    keys.add_arguments(partial(command, under=sub.add_subparsers(dest="action", required=True)))

    engine.add_arguments(commands.add_parser("engine", help="Install, compile and choose llama.cpp."))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    descriptors.fill_standard_streams()
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        configure_logs("warning")
        return uvloop.run(_work(args))
    except (ConfigError, GatewayError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _work(args: argparse.Namespace) -> Coroutine[Any, Any, int]:
    """Reads the config, if the command takes one, and returns what is left to do."""
    command, given = args.command, vars(args)
    if command == "engine":
        return engine.run(args)
    if command == "import":
        return importing.run(args.tool, args.path)
    flags = {key: given[key] for key in ("host", "port", "allow_keyless") if given.get(key)}
    models = tuple(given.get("models") or filter(None, [given.get("model")]))
    only_checked, with_added = command == "check-config", None if command == "serve" else library.with_added
    sources = Sources(args.config, dict(os.environ), flags, models, [], only_checked, with_added)
    settings = sources.load()
    if only_checked:
        # Not `check_exposure`: a front's secret usually comes from an environment that is not here.
        check_guarded(uvloop.run(keys.guarding(settings)))
        return check.check_config(settings, args.config)
    withhold_keys(settings)
    if command == "serve":
        check_exposure(uvloop.run(keys.guarding(settings)))
        return engine.refreshing(settings, serve.serve(settings, sources))
    named = sources.named(settings)
    work: dict[str, Callable[[], Coroutine[Any, Any, int]]] = {
        "bench": lambda: bench.run(settings, named, args.json),
        "check": lambda: check.check_constraint(settings, args.file, named, args.sample),
        "check-gpu": lambda: check_gpu.check(settings, named),
        "connect": lambda: connect.connect(settings, args.agent, args.url, args.served),
        "keys": lambda: keys.run(settings, args),
        "logs": lambda: logs.show(settings, args.url, args.name, args.lines),
        "models": lambda: library.show(settings, args.url, args.json),
        "plan": lambda: plan.show(settings, named, args.json),
        "pull": lambda: pull.pull(settings, named),
        "rm": lambda: library.remove(settings, args.url, args.name),
        "status": lambda: status.show(settings, args.url, args.json),
        "usage": lambda: usage.show(settings, args.url, args.since, args.form),
    }
    return work[command]()
