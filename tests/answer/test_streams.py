"""No stream ends in silence, whatever the backend does."""

import asyncio
import json

import openai
import pytest

from gateway.checks.gbnf import matches
from tests.support.answers import chat
from tests.support.scripted import CUT, DONE, HANG, Scripted, chunk, eventually, text, whole

PATH = "/v1/chat/completions"
OBJECT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": OBJECT, "strict": True}}]

ERROR = json.dumps({"code": 500, "message": "boom", "type": "server_error"}).encode()


def sdk(client):
    return openai.AsyncOpenAI(base_url=str(client.make_url("/v1")), api_key="unused", max_retries=0)


async def streamed(client, **fields):
    chunks = [each async for each in await sdk(client).chat.completions.create(**chat(**fields), stream=True)]
    return "".join(choice.delta.content or "" for each in chunks for choice in each.choices), chunks


def call(arguments, id="first"):
    return chunk(
        {"tool_calls": [{"index": 0, "id": f"call-{id}", "function": {"name": "f", "arguments": arguments}}]},
        id=id,
    )


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ([b'data: {"error": %b}\n\n' % ERROR], "generation_failed", 422),
        ([b'data: {"error": %b}\n\n' % ERROR, DONE], "generation_failed", 422),
        ([CUT], "backend_failed", 502),
        ([], "backend_failed", 502),
        ([DONE], "backend_failed", 502),
        ([chunk({"content": "lost"})[:25], CUT], "backend_failed", 502),
        ([b"data: {not json\n\n"], "backend_failed", 502),
    ],
    ids=["error event", "old error line", "cut", "silent end", "early DONE", "half an event", "broken event"],
)
async def test_a_failure_after_the_first_token_makes_the_sdk_raise(fronted, ending, code, status):
    """A broken stream is resumed on a backend that fails for good, so that is the error to be seen."""
    no_memory = 500, {"error": {"code": 500, "message": "out of memory"}}
    backend, said = Scripted([*text("one"), *ending], no_memory), []
    async with fronted(backend, {"kind": "chat"}) as client:
        with pytest.raises(openai.APIError) as raised:
            async for each in await sdk(client).chat.completions.create(**chat(), stream=True):
                said += [(choice.delta.content, choice.finish_reason) for choice in each.choices]
    assert (raised.value.body["code"], raised.value.body["status"]) == (code, status)
    assert said == [(None, None), ("one", None)]
    assert len(backend.bodies) == (2 if code == "backend_failed" else 1)


async def test_a_stream_that_breaks_every_backend_ends_when_its_retries_are_spent(fronted):
    async with fronted(Scripted([*text("one"), CUT], [CUT]), {"kind": "chat"}) as client:
        with pytest.raises(openai.APIError) as raised:
            await streamed(client)
    assert (raised.value.body["code"], raised.value.body["status"]) == ("backend_failed", 502)


@pytest.mark.parametrize("broken", [{}, {"choices": [{"message": {"content": "half"}}]}])
async def test_a_plain_answer_that_does_not_say_how_it_ended_is_tried_again(fronted, broken):
    plain = {"choices": [{"finish_reason": "length", "message": {"content": "whole"}}]}
    async with fronted(Scripted((200, broken), (200, plain))) as client:
        assert await (await client.post(PATH, json=chat(tools=TOOLS, logprobs=True))).json() == plain


async def test_the_backend_streams_however_short_the_answer(fronted):
    backend = Scripted(whole("a"))
    async with fronted(backend) as client:
        for _ in range(2):
            assert (await client.post(PATH, json=chat(max_tokens=1))).status == 200
    assert [body["stream"] for body in backend.bodies] == [True, True]


@pytest.mark.parametrize(
    "script", [(500, {"error": json.loads(ERROR)}), [b'data: {"error": %b}\n\n' % ERROR]]
)
async def test_an_early_fault_of_the_request_is_a_plain_4xx_and_not_the_backends(fronted, script):
    backend = Scripted(script, whole("fine"))
    async with fronted(backend) as client:
        response = await client.post(PATH, json=chat(stream=True))
        assert (response.status // 100, response.content_type) == (4, "application/json")
        assert (await streamed(client))[0] == "fine"
    assert len(backend.bodies) == 2
    assert backend.paths.count("/props") == 1


async def test_a_cut_before_the_first_event_is_retried(fronted):
    async with fronted(Scripted([CUT], whole("fine"))) as client:
        assert (await streamed(client))[0] == "fine"


async def test_plain_text_continues_by_prefill_with_one_id_and_summed_usage(fronted):
    backend = Scripted([*text("one", " two"), CUT], whole(" three", id="second", prompt=12))
    async with fronted(backend) as client:
        said, chunks = await streamed(client, max_tokens=10, stream_options={"include_usage": True})
    assert said == "one two three"
    assert {each.id for each in chunks} == {"first"}
    assert sum(bool(choice.delta.role) for each in chunks for choice in each.choices) == 1
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (10, 3)
    assert backend.bodies[1]["messages"][-1] == {"role": "assistant", "content": "one two"}
    assert backend.bodies[1]["max_tokens"] == 8


async def test_a_stream_that_lacks_only_its_ending_gets_no_token_too_many(fronted):
    backend = Scripted([*text("one", " two"), CUT], whole(" three", id="second", finish="length", prompt=12))
    async with fronted(backend) as client:
        said, chunks = await streamed(client, max_tokens=2, stream_options={"include_usage": True})
    assert (said, chunks[-1].usage.completion_tokens) == ("one two", 2)


async def test_a_template_that_takes_no_prefill_is_replayed(fronted):
    refusal = 400, {"error": {"code": 400, "message": "prefill is incompatible with enable_thinking"}}
    async with fronted(Scripted([*text("one"), CUT], refusal, whole("one", " two", id="second"))) as client:
        assert (await streamed(client))[0] == "one two"


async def test_reasoning_that_a_template_cannot_continue_is_replayed_with_the_same_seed(fronted):
    def thought(id):
        return [chunk({"reasoning_content": "hm"}, id=id)]

    backend = Scripted([*thought("first"), CUT], [*thought("second"), *whole("so", id="second")])
    async with fronted(backend) as client:
        said, chunks = await streamed(client)
    thoughts = [choice.delta.to_dict().get("reasoning_content") for each in chunks for choice in each.choices]
    assert (said, list(filter(None, thoughts)), {each.id for each in chunks}) == ("so", ["hm"], {"first"})
    assert backend.bodies[0] == backend.bodies[1] and backend.bodies[0]["seed"] >= 0


async def test_constrained_text_goes_on_under_the_rest_of_the_backends_grammar(fronted):
    made = 200, {"generation_settings": {"grammar": 'root ::= "{\\"n\\": " [0-9] "}"'}}
    backend = Scripted([*text('{"n"'), CUT], made, whole(": 1}"))
    async with fronted(backend) as client:
        assert (await streamed(client, extra_body={"json_schema": OBJECT}))[0] == '{"n": 1}'
    last = backend.bodies[-1]
    assert matches(last["grammar"], ": 1}") and "response_format" not in last


@pytest.mark.parametrize("replay", [('{"m"', ": 1}"), ("{",)], ids=["other text", "shorter"])
async def test_a_replay_that_differs_ends_in_an_error(fronted, replay):
    shows_no_grammar = 200, {}
    async with fronted(Scripted([*text('{"n"'), CUT], shows_no_grammar, whole(*replay))) as client:
        with pytest.raises(openai.APIError, match="did not repeat"):
            await streamed(client, extra_body={"json_schema": OBJECT})


async def test_an_answer_that_breaks_its_schema_is_retried_then_refused(fronted):
    backend = Scripted(whole("prose"), whole('{"n": 1}'), whole('{"n": "x"}'))
    async with fronted(backend) as client:
        first = await (await client.post(PATH, json=chat(json_schema=OBJECT))).json()
        second = await client.post(PATH, json=chat(json_schema=OBJECT))
        error = (await second.json())["error"]
    assert first["choices"][0]["message"]["content"] == '{"n": 1}'
    assert (second.status, error["code"], error["pointer"]) == (422, "output_violates_schema", "/n")
    assert len(backend.bodies) == 2 + 3


async def test_a_stream_that_breaks_its_schema_never_says_stop(fronted):
    async with fronted(Scripted(whole("prose"))) as client:
        raw = await (await client.post(PATH, json=chat(json_schema=OBJECT, stream=True))).text()
    assert '"stop"' not in raw and "[DONE]" not in raw
    assert json.loads(raw.strip().split("\n")[-1][6:])["error"]["code"] == "output_violates_schema"


async def test_an_answer_cut_by_max_tokens_is_not_held_to_its_schema(fronted):
    async with fronted(Scripted(whole('{"n"', finish="length"))) as client:
        _, chunks = await streamed(client, extra_body={"json_schema": OBJECT})
    assert chunks[-1].choices[0].finish_reason == "length"


async def test_a_required_call_never_streams_prose(fronted):
    called = [*text("Let me see."), call('{"n": 1}'), chunk(finish="tool_calls"), DONE]
    async with fronted(Scripted(whole("No thanks."), called, whole("No."))) as client:
        said, chunks = await streamed(client, tools=TOOLS, tool_choice="required")
        assert (said, chunks[-1].choices[0].finish_reason) == ("", "tool_calls")
        with pytest.raises(openai.UnprocessableEntityError, match="without calling a tool"):
            await streamed(client, tools=TOOLS, tool_choice="required")


async def test_strict_tool_arguments_are_verified(fronted):
    async with fronted(Scripted([call('{"n": "x"}'), chunk(finish="tool_calls"), DONE])) as client:
        response = await client.post(PATH, json=chat(tools=TOOLS))
        assert (await response.json())["error"]["param"] == "tools[0].function.parameters"


@pytest.mark.parametrize("streaming", [True, False])
async def test_pings_are_no_progress(fronted, streaming):
    backend = Scripted([HANG], whole("fine"))
    async with fronted(backend, timeouts={"stall": 0.3}) as client:
        assert "fine" in await (await client.post(PATH, json=chat(stream=streaming))).text()
        assert client.gateway.journal.recent()[0]["reason"] == "stall"


async def test_prompt_processing_is_progress_and_the_waiting_client_gets_pings(fronted):
    go = asyncio.Event()
    backend = Scripted([go, *whole("fine")])
    backend.working = True
    async with fronted(backend, timeouts={"stall": 1, "headers": 0.05}) as client:
        response = await client.post(PATH, json=chat(stream=True))
        assert await response.content.readline() == b": ping\n"
        assert response.headers["X-Accel-Buffering"] == "no"
        await eventually(lambda: backend.paths.count("/slots") > 8)
        go.set()
        assert "fine" in await response.text()
    assert len(backend.bodies) == 1


async def test_a_client_that_does_not_read_holds_no_slot(fronted):
    words = [f"{number} ".ljust(2000, "x") for number in range(5000)]
    async with fronted(Scripted(whole(*words), whole("next"), slots=1)) as client:
        slow = await client.post(PATH, json=chat(stream=True))
        assert (await streamed(client))[0] == "next"
        events = [json.loads(line[6:]) for line in (await slow.text()).split("\n\n")[:-2]]
    assert [event["choices"][0]["delta"].get("content") for event in events[1:-1]] == words


async def test_unknown_fields_pass_both_ways_and_credentials_do_not(fronted):
    script = [*text("hi"), chunk(finish="stop", timings={"novel": 1}), DONE]
    backend = Scripted(script)
    fields = {"chat_template_kwargs": {"a": [1]}, "novel": {"b": None}}
    async with fronted(backend, {"api_key": "theirs"}, api_keys=[{"name": "me", "key": "mine"}]) as client:
        response = await client.post(
            PATH, json=chat(**fields), headers={"x-api-key": "mine", "Cookie": "a=b"}
        )
        assert (await response.json())["timings"] == {"novel": 1}
    assert fields.items() <= backend.bodies[0].items()
    assert backend.headers[0]["Authorization"] == "Bearer theirs"
    assert "mine" not in str(backend.headers[0]) and "Cookie" not in backend.headers[0]


async def test_the_queue_is_bounded_and_has_a_deadline(fronted):
    go = asyncio.Event()
    backend = Scripted([*text("a"), go, *whole()], slots=1)
    async with fronted(backend, limits={"queue": 1}, timeouts={"queue": 1}) as client:
        running = await client.post(PATH, json=chat(stream=True))
        late = await asyncio.gather(*(client.post(PATH, json=chat()) for _ in range(2)))
        go.set()
        await running.read()
    assert sorted(response.status for response in late) == [429, 503]
    assert all(int(response.headers["Retry-After"]) > 0 for response in late)
    assert backend.most_running == 1


@pytest.mark.parametrize(
    ("fields", "together"),
    [
        ({"max_tokens": 600}, 3),
        ({"max_tokens": 100, "grammar_lazy": True}, 3),
        ({"max_tokens": 600, "grammar_lazy": True}, 1),
        ({"messages": [{"role": "user", "content": "word " * 600}]}, 1),
    ],
    ids=["it can be paused", "it is short", "it cannot", "long prompts"],
)
async def test_slots_that_share_a_cache_get_no_more_tokens_than_fit(fronted, fields, together):
    go = asyncio.Event()
    backend = Scripted([go, *whole("a")], slots=4, n_ctx=1000)
    async with fronted(backend, {"validate": False}) as client:
        requests = asyncio.gather(*(client.post(PATH, json=chat(**fields)) for _ in range(3)))
        await eventually(
            lambda: backend.running + client.gateway.fleet.status().models[0].queued == 3 and backend.running
        )
        go.set()
        assert [response.status for response in await requests] == [200] * 3
    assert backend.most_running == together


async def test_an_answer_outlives_a_shared_cache_that_was_full_all_the_same(fronted):
    full = b'data: {"error": {"code": 500, "message": "Context size has been exceeded."}}\n\n'
    async with fronted(Scripted([*text("one"), full], whole(" two"), slots=4)) as client:
        assert (await streamed(client))[0] == "one two"


async def test_the_next_turn_of_a_long_chat_is_not_counted_again(fronted):
    backend = Scripted(whole("ok", prompt=3000))
    messages = [{"role": "user", "content": "word " * 3000}]
    async with fronted(backend) as client:
        for _ in range(3):
            assert (await client.post(PATH, json={"messages": messages})).status == 200
            messages += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": "more"}]
    assert backend.paths.count("/tokenize") == 1


async def test_the_overflow_of_a_prompt_with_media_is_translated(fronted):
    error = {
        "code": 400,
        "type": "exceed_context_size_error",
        "message": "no",
        "n_prompt_tokens": 5000,
        "n_ctx": 4096,
    }
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 20_000}}
    async with fronted(Scripted((400, {"error": error}))) as client:
        answer = await (
            await client.post(PATH, json={"messages": [{"role": "user", "content": [image]}]})
        ).json()
    assert answer["error"]["code"] == "context_length_exceeded"
    assert "prompt is too long: 5000 tokens > 4095 maximum" in answer["error"]["message"]


async def test_withheld_prose_comes_back_neither_as_held_text_nor_in_a_replay(fronted):
    async with fronted(Scripted(whole("No", " thanks.", finish="length"))) as client:
        response = await client.post(
            PATH, json=chat(tools=TOOLS, tool_choice="required", stop="}x", stream=True)
        )
        assert (response.status, "thanks" in await response.text()) == (422, False)
    begun = [*text("Let me see."), call('{"n"')]
    rest = chunk({"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]})
    async with fronted(Scripted([*begun, CUT], [*begun, rest, chunk(finish="tool_calls"), DONE])) as client:
        said, chunks = await streamed(client, tools=TOOLS, tool_choice="required")
    assert (said, chunks[-1].choices[0].finish_reason) == ("", "tool_calls")


async def test_text_that_a_prefill_would_retokenize_is_replayed_first(fronted):
    backend = Scripted([*text("o", "ne"), CUT], whole("else"), whole(" two"))
    async with fronted(backend) as client:
        assert (await streamed(client))[0] == "one two"
    assert [len(body["messages"]) for body in backend.bodies] == [1, 1, 2]


async def test_openais_wrapper_is_not_taken_for_a_schema_that_allows_anything(fronted):
    async with fronted(Scripted(whole('"text"'))) as client:
        response = await client.post(PATH, json=chat(json_schema={"name": "x", "schema": OBJECT}))
        assert response.status == 422


@pytest.mark.parametrize(("before", "asked"), [([], 1), (text("one"), 0)], ids=["before output", "after"])
async def test_failed_backends_lead_to_a_fallback_only_until_output_has_begun(
    fronted, aiohttp_server, before, asked
):
    no_memory = 500, {"error": {"code": 500, "message": "out of memory"}}
    spare = Scripted(whole("spare"))
    models = {"spare": {"urls": [str((await aiohttp_server(spare.app)).make_url(""))]}}
    async with fronted(Scripted([*before, CUT], no_memory), {"fallback": ["spare"]}, models=models) as client:
        raw = await (await client.post(PATH, json=chat(stream=True))).text()
    assert (len(spare.bodies), "backend_failed" in raw) == (asked, not asked)
