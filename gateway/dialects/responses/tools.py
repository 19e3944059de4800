"""The tools of a Responses request. A chat has only functions, so those stand for the other kinds."""

from typing import Any, NamedTuple

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects import built_in_tools, custom_tools
from gateway.dialects.fields import objects, optional, placed, required, wrong
from gateway.dialects.translation import ChatTools, described

SEARCH = "tool_search"  # a type of tool, and the function that stands for it
# The built-in tools that a client runs, and where the item of a call to each has its arguments.
BUILT_IN = {"shell": "action", "local_shell": "action", "apply_patch": "operation", SEARCH: "arguments"}
_CALLABLE = ("function", "custom", *BUILT_IN)
_MOST_STEPS = 1_000_000  # a change of the tools may go through all of them
_DEFAULT_NAMESPACE = "functions"


class Tool(NamedTuple):
    """A tool as the client declared it, for which a function stands in the chat."""

    name: str
    namespace: str | None
    given: Json

    @property
    def kind(self) -> str:
        return str(self.given.get("type", "function"))


class RequestTools:
    def __init__(self, request: Json) -> None:
        self.offer = ChatTools()
        self.by_function: dict[str, Tool] = {}
        self._steps = 0
        self.add_all(request, "")
        for param, item in placed(request, "input") if isinstance(request.get("input"), list) else ():
            if item.get("type") in ("additional_tools", "tool_search_output"):
                self.add_all(item, param)
            elif item.get("type") == "configuration_update":
                self._update(optional(item, "tools", dict, param) or {}, f"{param}.tools")

    def choice(self, given: Any) -> Any:
        """`tool_choice`, for the chat."""
        if given in ("auto", "none", "required"):
            return given
        kind = given.get("type") if isinstance(given, dict) else None
        if kind in _CALLABLE:
            return _chosen(given, "tool_choice")
        if kind != "allowed_tools":
            raise wrong("tool_choice", "must be auto, none, required, a tool or allowed_tools")
        tools = objects(given, "tools", "tool_choice")
        allowed = [_chosen(each, "tool_choice.tools[]") for each in tools if each.get("type") in _CALLABLE]
        return {"type": kind, kind: {"mode": given.get("mode") or "auto", "tools": allowed}}

    def add_all(self, holder: Json, param: str, namespace: str | None = None, about: str = "") -> None:
        """A namespace's description, such as an MCP server's instructions, opens its first tool's."""
        for at, (where, tool) in enumerate(placed(holder, "tools", param)):
            self._add(tool, where, namespace, "" if at else about)

    def _add(self, tool: Json, param: str, namespace: str | None = None, about: str = "") -> None:
        kind, description = tool.get("type"), optional(tool, "description", str, param) or ""
        if kind == "namespace":
            return self.add_all(tool, param, required(tool, "name", str, param), description)
        place = (optional(tool, "environment", dict, param) if kind == "shell" else None) or {"type": "local"}
        hosted = tool.get("execution") != "client" if kind == SEARCH else place.get("type") != "local"
        if hosted or kind not in _CALLABLE:
            return self.offer.drop(tool)
        name, schema = _name(tool, param), tool.get("parameters")
        function = function_name(name, namespace)
        if (known := self.by_function.get(function)) and known.given == tool and param.startswith("input"):
            return self.offer.withdrawn.discard(function)  # a later turn may bring a tool again
        self.by_function[function] = Tool(name, namespace, tool)
        if kind == "custom":
            description, schema = custom_tools.description(tool, param), custom_tools.PARAMETERS
        elif built_in := built_in_tools.OPENAI.get(str(kind)):
            description, schema = built_in["description"], built_in["parameters"]
            for each in objects(place, "skills", f"{param}.environment"):
                description += f"\nSkill {each.get('name')}, in {each.get('path')}: {each.get('description')}"
        description = f"{about}\n\n{description}".rstrip() if about else description
        strict = tool.get("strict") in (None, True)
        told = described(description, "It returns JSON that follows this schema", tool.get("output_schema"))
        return self.offer.add(function, told, schema, f"{param}.parameters", strict)

    def _update(self, update: Json, param: str) -> None:
        """Applies the `tools` of a `configuration_update`."""
        changes = sum(len(objects(update, key, param)) + 1 for key in ("remove", "replace", "add"))
        self._steps += changes * len(self.by_function)
        if self._steps > _MOST_STEPS:
            raise GatewayError(Code.REQUEST_TOO_LARGE, "the history changes its tools too often", param=param)
        if update.get("replace") is not None:
            self.offer.withdrawn.update(self.by_function)
        for reference in objects(update, "remove", param):
            self.offer.withdrawn.update(self._referred_to(reference))
        for where, entry in placed(update, "replace", param) + placed(update, "add", param):
            if definition := optional(entry, "definition", dict, where):
                self._add(definition, f"{where}.definition")
            else:
                self.offer.withdrawn -= set(self._referred_to(required(entry, "reference", dict, where)))

    def _referred_to(self, reference: Json) -> list[str]:
        name = str(reference.get("name") or reference.get("type"))
        if reference.get("type") == "namespace":
            return [function for function, tool in self.by_function.items() if tool.namespace == name]
        return [function_name(name, str(reference.get("namespace") or ""))]


def found_by_search(output: Json, param: str) -> list[str]:
    """The functions that a `tool_search_output` brings."""
    toolbox = RequestTools({})
    toolbox.add_all(output, param)
    return list(toolbox.by_function)


def function_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def _name(tool: Json, param: str) -> str:
    return str(tool["type"]) if tool["type"] in BUILT_IN else required(tool, "name", str, param)


def _chosen(tool: Json, param: str) -> Json:
    name = function_name(_name(tool, param), optional(tool, "namespace", str, param))
    return {"type": "function", "function": {"name": name}}
