"""The `llama-gateway` command. Its help is also docs/reference/commands.md."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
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
from gateway.telemetry.logs import configure_logs


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="llama-gateway", description="A gateway for llama.cpp servers.")
    parser.add_argument("--version", action="version", version=version("llama-gateway"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, under: Any = commands) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = under.add_parser(name, help=text, description=text)
        default = os.environ.get(ENV_PREFIX + "CONFIG") or None
        sub.add_argument(
            "--config", type=Path, metavar="FILE", default=default, help="the YAML configuration"
        )
        return sub

    url = "where the gateway listens (default: from the config, or http://127.0.0.1:8080)"
    models = "a GGUF file, hf:owner/repo[:quant], ollama:NAME, or a model's name"
    sub = command(
        "serve", "Serve, and preload each MODEL. With no config and no MODEL, serve a starter model."
    )
    sub.add_argument("--host", help="the address to listen on (default 127.0.0.1)")
    sub.add_argument("--port", help="the port to listen on (default 8080)")
    sub.add_argument(
        "--allow-keyless", action="store_const", const=True, help="listen beyond loopback without keys"
    )
    sub.add_argument("models", nargs="*", metavar="MODEL", help=models)

    text = "Check a configuration, and name each fault with its fix."
    sub = commands.add_parser("check-config", help=text, description=text)
    sub.add_argument("config", type=Path, metavar="FILE")

    text = "Print a config from another program's, with a comment for what it lacks. Changes no file."
    sub = commands.add_parser("import", help=text, description=text)
    sub.add_argument("tool", choices=importing.TOOLS, type=str.lower)
    sub.add_argument("path", nargs="?", type=Path, metavar="PATH", help="its config, or Ollama's store")

    sub = command("check", "Check a grammar or a JSON Schema. Exits with 1 if it, or a sample, is refused.")
    sub.add_argument("file", type=Path, metavar="FILE", help="a schema if it ends in .json or starts with {")
    sub.add_argument("--model", help=f"whose build and vocabulary judge a grammar: {models}")
    sub.add_argument(
        "--sample", action="append", default=[], metavar="TEXT", help="a text to test; repeatable"
    )

    sub = command("pull", "Fetch llama.cpp and models ahead of time; by default all that are configured.")
    sub.add_argument("models", nargs="*", metavar="MODEL", help=models)

    sub = command("models", "List the models that are configured, added or only on disk.")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--url", help=url)

    sub = command("rm", "Remove an added model, or a source that no model uses, and free its files.")
    sub.add_argument("name", metavar="MODEL")
    sub.add_argument("--url", help=url)

    sub = command("usage", "Show tokens by key, model and day. A key is found as for `status`.")
    sub.add_argument("--since", metavar="7d", help="a duration or a date (default: all that is kept)")
    sub.add_argument("--url", help=url)
    forms = sub.add_mutually_exclusive_group()
    for form in ("json", "csv"):
        forms.add_argument(
            f"--{form}", dest="form", action="store_const", const=form, help=f"print {form.upper()}"
        )

    sub = command("logs", "Show the log of a model's running and failed backends. Needs an admin's key.")
    sub.add_argument("name", metavar="MODEL")
    sub.add_argument("--lines", type=int, default=100, metavar="N", help="of each backend (default 100)")
    sub.add_argument("--url", help=url)

    sub = command("plan", "Show where each model would go, and with what context. Loads nothing.")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("models", nargs="*", metavar="MODEL", help=models)

    sub = command(
        "check-gpu", "Load, swap, split and kill a model on this machine's GPUs, and check the sums."
    )
    sub.add_argument("model", nargs="?", metavar="MODEL", help=f"by default the starter model: {models}")

    sub = command("bench", "Measure a model's speed as the gateway runs it, and say what would raise it.")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("model", nargs="?", metavar="MODEL", help=f"by default the first chat model: {models}")

    sub = command("status", f"Show a running gateway. A key is read from {ENV_PREFIX}KEY or the config.")
    sub.add_argument("--url", help=url)
    sub.add_argument("--json", action="store_true", help="print JSON")

    sub = command("connect", "Print the settings that point a coding agent at the gateway. Changes no file.")
    sub.add_argument("agent", choices=AGENTS, type=str.lower)
    sub.add_argument("--model", dest="served", metavar="NAME", help="the model to use, if several take tools")
    sub.add_argument("--url", help=url)

    sub = commands.add_parser("keys", help="Make, list and revoke API keys.")
    keys.add_arguments(partial(command, under=sub.add_subparsers(dest="action", required=True)))

    engine.add_arguments(commands.add_parser("engine", help="Install, compile and choose llama.cpp."))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    descriptors.fill_standard_streams()
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = {key: value for key in ("host", "port", "allow_keyless") if (value := getattr(args, key, None))}
    models = tuple(getattr(args, "models", ()) or filter(None, [getattr(args, "model", None)]))
    sources = Sources(
        getattr(args, "config", None),
        dict(os.environ),
        flags,
        models,
        elsewhere=args.command == "check-config",
        with_added=None if args.command == "serve" else library.with_added,
    )
    try:
        configure_logs("warning")
        if args.command == "engine":
            return uvloop.run(engine.run(args))
        if args.command == "import":
            return uvloop.run(importing.run(args.tool, args.path))
        settings = sources.load()
        if not sources.elsewhere:  # `check-config` reports on those variables
            withhold_keys(settings)
        match args.command:
            case "serve":
                check_exposure(uvloop.run(keys.guarding(settings)))
                return uvloop.run(engine.refreshing(settings, serve.serve(settings, sources)))
            case "check-config":
                # Not `check_exposure`: a front's secret usually comes from an environment that is not here.
                check_guarded(uvloop.run(keys.guarding(settings)))
                return uvloop.run(check.check_config(settings, args.config))
            case "check":
                return uvloop.run(
                    check.check_constraint(settings, args.file, sources.named(settings), args.sample)
                )
            case "connect":
                return uvloop.run(connect.connect(settings, args.agent, args.url, args.served))
            case "pull":
                return uvloop.run(pull.pull(settings, sources.named(settings)))
            case "models":
                return uvloop.run(library.show(settings, args.url, args.json))
            case "rm":
                return uvloop.run(library.remove(settings, args.url, args.name))
            case "usage":
                return uvloop.run(usage.show(settings, args.url, args.since, args.form))
            case "keys":
                return uvloop.run(keys.run(settings, args))
            case "logs":
                return uvloop.run(logs.show(settings, args.url, args.name, args.lines))
            case "plan":
                return uvloop.run(plan.show(settings, sources.named(settings), args.json))
            case "bench":
                return uvloop.run(bench.run(settings, sources.named(settings), args.json))
            case "check-gpu":
                return uvloop.run(check_gpu.check(settings, sources.named(settings)))
            case _:
                return uvloop.run(status.show(settings, args.url, args.json))
    except (ConfigError, GatewayError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
