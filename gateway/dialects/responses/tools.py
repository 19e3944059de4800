"""The tools of a Responses request. A chat has only functions, so those stand for the other kinds."""

from typing import Any, NamedTuple

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.translation import ChatTools

SEARCH = "tool_search"  # a type of tool, and the function that stands for it
_CALLABLE = ("function", "custom")
_DEFAULT_NAMESPACE = "functions"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    """A tool as the client declared it, for which a function stands in the chat."""

    name: str
    namespace: str | None
    given: Json

    @property
    def is_custom(self) -> bool:
        return self.given.get("type") == "custom"

    @property
    def is_search(self) -> bool:
        return self.given.get("type") == SEARCH


class RequestTools:
    def __init__(self, request: Json) -> None:
        self.offer = ChatTools()
        self.by_function: dict[str, Tool] = {}
        self.add_all(request, "tools")
        for at, item in enumerate(request["input"] if isinstance(request.get("input"), list) else ()):
            if isinstance(item, dict) and item.get("type") in ("additional_tools", "tool_search_output"):
                self.add_all(item, f"input[{at}].tools")

    def choice(self, given: Any) -> Any:
        """`tool_choice`, for the chat."""
        if given in ("auto", "none", "required"):
            return given
        kind = given.get("type") if isinstance(given, dict) else None
        if kind in _CALLABLE:
            return _chosen(given, "tool_choice")
        if kind != "allowed_tools":
            raise invalid(
                "`tool_choice` must be auto, none, required, a tool or allowed_tools", "tool_choice"
            )
        tools = objects(given, "tools", "tool_choice.tools")
        allowed = [_chosen(each, "tool_choice.tools[]") for each in tools if each.get("type") in _CALLABLE]
        return {"type": kind, kind: {"mode": given.get("mode") or "auto", "tools": allowed}}

    def add_all(self, holder: Json, param: str, namespace: str | None = None) -> None:
        for at, tool in enumerate(objects(holder, "tools", param)):
            where, kind = f"{param}[{at}]", tool.get("type")
            searches = kind == SEARCH and tool.get("execution") == "client"
            if not searches and kind not in ("function", "custom", "namespace"):
                self.offer.drop(tool)
                continue
            name = SEARCH if searches else required(tool, "name", str, f"{where}.name")
            if kind == "namespace":
                first = len(self.offer.functions)
                self.add_all(tool, f"{where}.tools", name)
                self._introduce(first, optional(tool, "description", str, f"{where}.description"))
                continue
            function = function_name(name, namespace)
            known = self.by_function.get(function)
            if known and known.given == tool and not param.startswith("tools"):
                continue  # a later turn may bring a tool again
            self.by_function[function] = Tool(name, namespace, tool)
            if kind == "custom":
                self.offer.add(
                    function, {"description": _described(tool, where)}, _FREE_TEXT, where, strict=True
                )
            else:
                strict = tool.get("strict") in (None, True)
                self.offer.add(function, tool, tool.get("parameters"), f"{where}.parameters", strict)

    def _introduce(self, first: int, about: str | None) -> None:
        """A namespace's description, such as an MCP server's instructions, opens its first tool's."""
        if about and first < len(self.offer.functions):
            function = self.offer.functions[first]["function"]
            function["description"] = f"{about}\n\n{function['description'] or ''}".rstrip()


def found_by_search(output: Json, param: str) -> list[str]:
    """The functions that a `tool_search_output` brings."""
    toolbox = RequestTools({})
    toolbox.add_all(output, f"{param}.tools")
    return list(toolbox.by_function)


def function_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def _chosen(tool: Json, param: str) -> Json:
    name = required(tool, "name", str, f"{param}.name")
    namespace = optional(tool, "namespace", str, f"{param}.namespace")
    return {"type": "function", "function": {"name": function_name(name, namespace)}}


def _described(tool: Json, param: str) -> str:
    """The model is told the format of a custom tool's text. Nothing enforces it."""
    description = optional(tool, "description", str, f"{param}.description") or ""
    form = optional(tool, "format", dict, f"{param}.format") or {}
    if not form.get("definition"):
        return description
    return (
        f"{description}\n\n`input` must follow this {form.get('syntax', '')} grammar:\n{form['definition']}"
    )
