"""`llama-gateway check` and `check-config`."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import orjson

from gateway.app import Gateway
from gateway.cli.check_engines import check_engines
from gateway.config import unlisted
from gateway.config.fields import scheme_of
from gateway.config.load import ConfigError, import_advice, read_text
from gateway.config.settings import Settings
from gateway.config.tls import server_context, trust_in_nodes
from gateway.core.errors import GatewayError
from gateway.core.sender import Sender
from gateway.core.types import Json
from gateway.dialects.lookups import GrammarCheck
from gateway.library.bars import progress_bars
from gateway.library.models.header import read_card
from gateway.request.stages import Reply, Request
from gateway.telemetry.observer import Observer

_LIBRARY_NAME = re.compile(r"(?!.*(?i:\.gguf)$)(?!.*sha256-)\w[\w./-]*(:[\w.-]+)?")


async def check_config(settings: Settings, file: Path) -> int:
    """A config is often checked away from the machine that runs it, so a file that may be there warns."""
    faults, warnings = [], [*_unsearched(settings.models_dir)]
    for key, path in settings.missing_files.items():
        if fault := _fault(key, path, settings.folder):
            faults.append(f"{file}: {key}: {fault}")
        else:
            advice = "" if ".args: " in key else " (a repository is written hf:owner/repo)"
            warnings.append(f"{key}: warning: there is no file {path} on this machine{advice}")
    for given, read in ((settings.tls.key, server_context), (settings.tls.ca, trust_in_nodes)):
        try:
            if given and not (given.is_relative_to(settings.folder) or os.access(given.parent, os.X_OK)):
                warnings.append(f"tls: warning: {given} cannot be checked, as its folder is not open here")
            elif given:
                read(settings.tls)
        except ConfigError as error:
            faults.append(f"{file}: {error}")
    refused, unchecked = await check_engines(settings)
    faults += [f"{file}: {fault}" for fault in (*_unreadable(settings), *refused)]
    remarks = (*_about_keys(settings), *_about_models(settings), *unchecked)
    warnings += [f"warning: {each}" for each in remarks]
    for warning in warnings:
        print(f"{file}: {warning}", file=sys.stderr)
    if faults:
        raise ConfigError("\n".join(faults))
    role = "a front" if settings.is_front else f"models: {', '.join(settings.models) or 'none'}"
    print(f"{file}: ok ({role}; keys: {len(settings.api_keys)})")
    return 0


def _unreadable(settings: Settings) -> Iterator[str]:
    """The local models whose files would not load, such as one that was half copied."""
    for name, model in settings.models.items():
        if model.source and not scheme_of(model.source) and os.access(model.source, os.R_OK):
            try:
                read_card(Path(model.source))
            except GatewayError as error:
                yield f"models.{name}.source: {error}"


def _about_keys(settings: Settings) -> Iterator[str]:
    named = [key.key_env for key in settings.api_keys] + [m.api_key_env for m in settings.models.values()]
    for name in dict.fromkeys(named):
        if name and not os.environ.get(name):
            yield f"the environment variable {name} is not set here; the gateway will not start without it"
    for key in settings.api_keys:
        if key.expired:
            yield f"the key `{key.name}` has expired"
        if key.key and re.search(r"""^["']|[,;]""", key.key.get_secret_value()):
            yield f"the secret of `{key.name}` holds a quote, a comma or a semicolon; clients must send it"
    names = settings.names
    for grant in filter(None, (*settings.api_keys, settings.anonymous)) if settings.models else ():
        unknown = (name for name in grant.models or () if not names.meant_by(name))
        yield from (f"access is granted to `{name}`, which is no model here" for name in unknown)


def _about_models(settings: Settings) -> Iterator[str]:
    if not (settings.models or settings.models_dir or settings.allow_pull or settings.is_front):
        yield "it names no model and no node, so there is nothing to serve"
    local = {name: model for name, model in settings.models.items() if model.source}
    if sum(model.pinned for model in local.values()) == settings.max_loaded:
        unpinned = (name for name, model in local.items() if not model.pinned)
        yield from (f"pinned models fill `max_loaded`, so `{name}` cannot load" for name in unpinned)


def _fault(key: str, missing: Path, folder: Path) -> str | None:
    """Why a file that is missing here is unlikely to be on any machine."""
    beside = missing.is_relative_to(folder)
    if ".args: " in key and missing.suffix.lower() != ".gguf":
        return f"there is no file {missing}" if beside or os.access(missing.parent, os.X_OK) else None
    name = str(missing.relative_to(folder)) if beside else ""
    if key.endswith(".source") and _LIBRARY_NAME.fullmatch(name):
        repository = name.removeprefix("hf.co/").removeprefix("huggingface.co/")
        return (
            f"`{name}` is no file; write a GGUF path, a model of Ollama's as ollama:{name}, or "
            f"a Hugging Face repository as hf:{repository if '/' in repository else 'owner/repo:Q4_K_M'}"
        )
    return None


def _unsearched(models_dir: Path | None) -> Iterator[str]:
    listing = unlisted.search(models_dir) if models_dir else {}
    if models_dir and (advice := import_advice(models_dir)):
        yield f"models_dir: warning: {advice}"
    if len(listing) == unlisted.MAX_FOLDERS:
        yield f"models_dir: warning: only the first {unlisted.MAX_FOLDERS} folders are searched"
    for folder in listing:
        if not os.access(folder, os.R_OK):
            yield f"models_dir: warning: {folder} cannot be read"


async def check_constraint(settings: Settings, file: Path, models: list[str], samples: list[str]) -> int:
    """Runs the very check of POST /grammar. A model is loaded only if the grammar needs its tokens."""
    body = _read_constraint(file) | {"model": models[0] if models else None, "samples": samples}
    idle = {
        name: each.model_copy(update={"preload": False, "pinned": False, "checked": True})
        for name, each in settings.models.items()
    }
    gateway = Gateway(settings.model_copy(update={"models": idle, "state": "off"}))
    unobserved = Observer(()).begin("check", GrammarCheck.api, GrammarCheck.path)
    request = Request(GrammarCheck(), body, Sender("", 0), settings, bool, unobserved, Reply(), None)
    with progress_bars() as on_progress:
        async with gateway.running(on_progress):
            try:
                report = orjson.loads(await gateway.pipeline.run(request))
            except GatewayError as error:
                place = [file, error.details.get("line"), error.details.get("column")]
                print(":".join(map(str, filter(None, place))), error.code, error, sep=": ", file=sys.stderr)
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
