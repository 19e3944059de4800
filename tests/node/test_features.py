"""What the listings say that a model can do, before it loads and after."""

import pytest

from gateway.config.models import ModelSettings
from gateway.node.features import features, given_template
from tests.support.models.puppet import puppet_model
from tests.support.served import ONE_THREAD, Served

PLAIN = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("template", "tools", "thinking"),
    [
        (None, True, False),
        (PLAIN, False, False),
        ("{%- if tools %}", True, False),
        (
            "{# no tools, no <think> #}You think about tools.{{ 'Give your reasoning, \\' and use tools' }}",
            False,
            False,
        ),
        ("{{ message.tools }}{{ builtin_tools }}", False, False),
        ("{{ '<think>' }}", False, True),
        ("[THINK]", False, True),
        ("{% if enable_thinking %}{{ tools | tojson }}", True, True),
        pytest.param("{{ '" * 100_000, False, False, id="never closed"),
    ],
)
def test_a_template_is_judged_by_its_code_and_not_by_its_prose(template, tools, thinking):
    assert features(template, False, ()) == (tools, thinking, False)


@pytest.mark.parametrize(
    ("args", "template"),
    [
        ([], None),
        (["--chat_template_file", "mine.jinja"], "mine"),
        (["--chat-template-file", "absent.jinja"], None),
        (["--chat-template", "gemma"], "gemma"),
        (["--chat-template-file", "mine.jinja", "--no-jinja"], ""),
    ],
)
def test_args_may_replace_the_template(tmp_path, args, template):
    (tmp_path / "mine.jinja").write_text("mine")
    assert given_template(ModelSettings(source="a.gguf", args=args), tmp_path) == template


def listed(served, name):
    entry = served.http.get(f"/v1/models/{name}").json()
    shown = served.post("/api/show", {"model": name}).json()
    (tag,) = (
        each for each in served.http.get("/api/tags").json()["models"] if each["name"] == f"{name}:latest"
    )
    assert entry["capabilities"] == shown["capabilities"] == tag["capabilities"]
    assert ("tools" in shown["template"].lower()) == ("tools" in shown["capabilities"])
    return entry["loaded"], entry["meta"]["n_ctx"], entry["capabilities"][1:]


def test_the_listings_say_before_a_load_what_they_say_after_it_unless_the_probes_know_better(tmp_path):
    (tmp_path / "boasts.jinja").write_text("{% set unused = [tools, enable_thinking] %}" + PLAIN)
    (tmp_path / "thinks.jinja").write_text(PLAIN + "{{ '<think>' if enable_thinking else '' }}")
    models = {
        name: puppet_model(args=[*ONE_THREAD, "--chat-template-file", str(tmp_path / f"{name}.jinja")])
        for name in ("boasts", "thinks")
    }
    models |= {"own": puppet_model(args=ONE_THREAD, context=512), "calls": puppet_model()}
    expected = {
        "own": (512, [], []),
        "calls": (1024, ["tools"], ["tools"]),
        "thinks": (1024, ["thinking"], ["thinking"]),
        "boasts": (1024, ["tools", "thinking"], []),
    }
    with Served({"models": models}) as served:
        for name, (context, before, after) in expected.items():
            assert listed(served, name) == (False, context, before)
            served.post("/tokenize", {"model": name, "content": ""}).raise_for_status()
            assert listed(served, name) == (True, context, after)
