"""`llama-gateway check` and `check-config`."""

import sys
from pathlib import Path

import orjson

from gateway.app import Gateway
from gateway.config.load import ConfigError, read_text
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.sender import Sender
from gateway.core.types import Json
from gateway.dialects.lookups import GrammarCheck
from gateway.pipeline.job import Job
from gateway.pipeline.request import Request
from gateway.store.bars import progress_bars
from gateway.telemetry.observer import Observer


def check_config(settings: Settings, file: Path) -> int:
    """A missing file is only a warning: a config is often checked away from the machine that runs it."""
    warnings = [
        f"{key}: warning: there is no file {path} on this machine (a repository is written hf:owner/repo)"
        for key, path in settings.missing_files.items()
    ]
    names = settings.names
    for grant in filter(None, (*settings.api_keys, settings.anonymous)) if settings.models else ():
        unknown = [name for name in grant.models or () if not names.meant_by(name)]
        warnings += [f"warning: access is granted to `{name}`, which is no model here" for name in unknown]
    for warning in warnings:
        print(f"{file}: {warning}", file=sys.stderr)
    role = "a front" if settings.is_front else f"models: {', '.join(settings.models) or 'none'}"
    print(f"{file}: ok ({role}; keys: {len(settings.api_keys)})")
    return 0


async def check_constraint(settings: Settings, file: Path, models: list[str], samples: list[str]) -> int:
    """Runs the very check of POST /grammar. A model is loaded only if the grammar needs its tokens."""
    body = _read_constraint(file) | {"model": models[0] if models else None, "samples": samples}
    idle = {
        name: each.model_copy(update={"preload": False, "checked": True})
        for name, each in settings.models.items()
    }
    gateway = Gateway(settings.model_copy(update={"models": idle}))
    unobserved = Observer(()).begin("check", GrammarCheck.api, GrammarCheck.path)
    job = Job(Request(GrammarCheck(), body, Sender("", 0)), settings, lambda model: True, unobserved, {})
    with progress_bars() as on_progress:
        async with gateway.running(on_progress):
            try:
                report = orjson.loads(await gateway.pipeline.run(job))
            except GatewayError as error:
                where = [file, error.details.get("line"), error.details.get("column")]
                print(
                    f"{':'.join(str(part) for part in where if part)}: {error.code}: {error}", file=sys.stderr
                )
                return 1
    print(f"{file}: valid {report['kind']}")
    for pointer in report["relaxed"]:
        print(f"  verified after generation, not held during it: {pointer}")
    for sample, result in zip(samples, report["samples"], strict=True):
        print(f"  {sample!r}: {'matches' if result['valid'] else result['message']}")
    return 0 if all(result["valid"] for result in report["samples"]) else 1


def _read_constraint(file: Path) -> Json:
    text = read_text(file)
    if not text.strip():
        raise ConfigError(f"{file}: it is empty")
    if file.suffix.lower() != ".json" and not text.lstrip().startswith("{"):
        return {"grammar": text}
    try:
        return {"json_schema": orjson.loads(text)}
    except orjson.JSONDecodeError as error:
        raise ConfigError(
            f"{file}:{error.lineno}:{error.colno}: invalid_schema: not JSON: {error.msg}"
        ) from None
