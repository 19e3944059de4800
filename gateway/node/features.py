"""Whether a model takes tools, reasons and sees: as its files suggest, until its replicas are probed."""

import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gateway.config import flags
from gateway.config.models import ModelSettings
from gateway.core.capabilities import Capabilities

MAX_TEMPLATE = 2**20
_TAG = re.compile(r"\{#.*?(?:#\}|\Z)|\{[{%](.*?)(?:[}%]\}|\Z)", re.DOTALL)
_STRING = re.compile(r"""(["'])(?:\\.|(?!\1).)*+(?:\1|\Z)""", re.DOTALL)
_REASONING = re.compile(r"(?i:[<\[]/?think[>\]])|\w_thinking\b|\breasoning_(?:content|effort)\b|\.thinking\b")


class Features(NamedTuple):
    tools: bool
    thinking: bool
    vision: bool


def given_template(settings: ModelSettings, folder: Path) -> str | None:
    """The template that `args` puts in place of the model's own. A built-in one is only its name."""
    if flags.has(settings.args, flags.NO_JINJA):
        return ""
    if (name := flags.value(settings.args, flags.TEMPLATE_FILE)) is None:
        return flags.value(settings.args, flags.TEMPLATE)
    try:
        if not (folder / name).is_file():  # opening a pipe would block
            return None
        with (folder / name).open(encoding="utf-8", errors="replace") as file:
            return file.read(MAX_TEMPLATE)
    except OSError:  # the load will say so
        return None


def features(template: str | None, projector: bool, replicas: Collection[Capabilities]) -> Features:
    """While nothing is known of its template, a model is given the benefit of the doubt about tools."""
    tools, thinking = (True, False) if template is None else _mentions(template[:MAX_TEMPLATE])
    if probed := [each.traits for each in replicas if each.traits.template]:
        tools = any(each.takes_tools for each in probed)
        thinking = any(each.thought_end or each.switch for each in probed)
    return Features(tools, thinking, any(each.vision for each in replicas) if replicas else projector)


@lru_cache(1024)
def _mentions(template: str) -> tuple[bool, bool]:
    """Whether it reads the variable `tools`, and whether it knows of reasoning. Its prose does not count."""
    code = " ".join(_STRING.sub("", tag) for tag in _TAG.findall(template))
    uncommented = _TAG.sub(lambda tag: "" if tag[1] is None else tag[0], template)
    return bool(re.search(r"(?<![\w.])tools\b", code)), bool(_REASONING.search(uncommented))
