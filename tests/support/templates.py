"""Small chat templates: one for each habit that real ones have, and stand-ins for real formats.

Set LLAMA_TEMPLATES to llama.cpp's folder models/templates, and the tests take the real ones as well.
"""

import os
from pathlib import Path

from tests.support.models.puppet import SMALL_TALK, puppet
from tests.support.served import ONE_THREAD

OWN = Path(__file__).parents[1] / "cases" / "templates"
REAL = {path.stem: path for path in Path(os.environ.get("LLAMA_TEMPLATES", OWN / "none")).glob("*.jinja")}
STAND_INS = {
    "Qwen3.5-4B": "xml-thinking",
    "Qwen-Qwen3-0.6B": "xml-thinking",
    "Qwen3-Coder": "xml-calls",
    "openai-gpt-oss-120b": "channels",
    "google-gemma-2-2b-it": "drops-tools",
    "mistralai-Mistral-Nemo-Instruct-2407": "short-ids",
    "google-gemma-4-31B-it": "no-type-lists",
}
SHOW_PROMPTS = {"LLAMA_SERVER_SLOTS_DEBUG": "1"}

_CHATML = """\
{%- set seen = namespace(turns=0) -%}
{before}
{%- if {tools} -%}<|im_start|>system
{% for tool in {tools} if tool %}{{ tool.function | tojson }}{for_tool}
{% endfor %}<|im_end|>
{% endif -%}
{%- for message in messages -%}
{for_message}
{%- if {keep} -%}
<|im_start|>{{ message.role }}
{% if message.content and {text} %}{{ message.content }}{% endif %}
{%- for call in message.tool_calls or [] -%}
{%- if {call} -%}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endif -%}
{%- endfor -%}
<|im_end|>
{% endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<|im_start|>assistant
{% endif -%}
"""


def _raises(condition):
    return f"{{%- if {condition} -%}}{{{{ raise_exception('Not this history.') }}}}{{%- endif -%}}"


_ALTERNATES = (
    "{%- if message.role in ('user', 'assistant') and not message.tool_calls -%}"
    + _raises("(message.role == 'user') != (seen.turns % 2 == 0)")
    + "{%- set seen.turns = seen.turns + 1 -%}{%- endif -%}"
)
_SHORT_IDS = (
    "{%- for call in message.tool_calls or [] -%}" + _raises("call.id | length != 9") + "{%- endfor -%}"
)
_NO_TYPE_LISTS = (
    "{%- for name, schema in tool.function.parameters.properties | items -%}"
    + _raises("'items' in schema and schema['items'].type is defined and schema['items'].type is not string")
    + "{%- endfor -%}"
)
HABITS = {
    "none": {},
    "system-first": {"for_message": _raises("message.role == 'system' and not loop.first")},
    "needs-a-user": {"before": _raises("not messages | selectattr('role', 'equalto', 'user') | list")},
    "alternates": {"for_message": _ALTERNATES},
    "short-ids": {"for_message": _SHORT_IDS},
    "one-call": {"for_message": _raises("message.tool_calls and message.tool_calls | length > 1")},
    "drops-system": {"keep": "loop.first or message.role != 'system'"},
    "system-by-last-user": {"keep": "message.role != 'system' or messages[-1].role == 'user'"},
    "drops-calls": {"call": "loop.first", "text": "not message.tool_calls"},
    "drops-greeting": {
        "keep": "not (tools and loop.index0 == 1 and messages[0].role == 'system' and message.role != 'user')"
    },
    "drops-tools": {"tools": "[]", "call": "false", "keep": "message.role != 'tool'"},
    "no-type-lists": {"for_tool": _NO_TYPE_LISTS},
}


def template(name, folder):
    """The file of a real template, of a habit or of a stand-in."""
    if name not in HABITS:
        return REAL.get(name) or OWN / f"{name}.jinja"
    parts = dict.fromkeys(("before", "for_tool", "for_message"), "")
    parts |= {"tools": "tools"} | dict.fromkeys(("keep", "text", "call"), "true") | HABITS[name]
    text = _CHATML
    for key, part in parts.items():
        text = text.replace(f"{{{key}}}", part)
    (path := folder / f"{name}.jinja").write_text(text)
    return path


def model_with(file, says=SMALL_TALK, **changes):
    args = [*ONE_THREAD, "--chat-template-file", str(file)]
    return {
        "source": str(puppet(says, resumes=isinstance(says, list))),
        "context": 4096,
        "slots": 1,
        "args": args,
    } | changes


def last_prompt(served, model):
    """Needs SHOW_PROMPTS, and `open: [slots]`."""
    return served.http.get("/slots", params={"model": model}).json()[0]["prompt"]
