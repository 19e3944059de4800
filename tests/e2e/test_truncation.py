"""Long inputs of embeddings and reranking. Each word here is one token, and both models read 512."""

import json
import math
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import cohere
import pytest

from tests.support.answers import read
from tests.support.bare_server import bare_server
from tests.support.cluster import SECRET, front_config
from tests.support.served import RERANK, Served

START, END = "berlin has many people ", " the old dog sleeps"
LONG = START + "red house " * 600 + END
WORDS = LONG.split()
QUERY = "how many people live in berlin"


def embed(gateway, given, **options):
    return gateway.post("/v1/embeddings", {"model": "embed", "input": given} | options)


def rerank(gateway, documents, query=QUERY, **options):
    return gateway.post("/v1/rerank", {"model": "rerank", "query": query, "documents": documents} | options)


def scores(response):
    return {each["index"]: each["relevance_score"] for each in response.json()["results"]}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt_tokens": -1}, WORDS[:510]),
        ({"truncate_prompt_tokens": 8192}, WORDS[:510]),
        ({"truncate_prompt_tokens": 6}, WORDS[:4]),
        ({"truncate_prompt_tokens": 6, "truncation_side": "left"}, WORDS[-4:]),
        ({"truncate": "START"}, WORDS[-510:]),
    ],
)
def test_an_input_embeds_as_the_words_that_are_kept(gateway, options, kept):
    cut, whole = embed(gateway, ["a cat", LONG], **options), embed(gateway, ["a cat", " ".join(kept)])
    assert cut.json()["usage"] == whole.json()["usage"]
    for got, wanted in zip(cut.json()["data"], whole.json()["data"], strict=True):
        assert got["embedding"] == pytest.approx(wanted["embedding"], abs=0.005)
    assert cut.headers["X-Gateway-Truncated-Inputs"] == "1"
    assert "X-Gateway-Truncated-Inputs" not in whole.headers


def test_tokens_are_cut_too(gateway):
    assert embed(gateway, [2000] * 999, truncate_prompt_tokens=9).json()["usage"]["prompt_tokens"] == 9


@pytest.mark.parametrize(
    ("options", "query", "kept"),
    [
        ({"truncate_prompt_tokens": -1}, QUERY, WORDS[:503]),
        ({"max_tokens_per_doc": 4}, QUERY, WORDS[:4]),
        ({"truncate_prompt_tokens": 15, "truncation_side": "left"}, QUERY, WORDS[-6:]),
        ({"max_tokens_per_query": 3, "max_tokens_per_doc": 5}, "how many people", WORDS[:5]),
    ],
)
def test_a_document_scores_as_the_words_that_are_kept_and_comes_back_whole(gateway, options, query, kept):
    cut = rerank(gateway, ["a cat", LONG], return_documents=True, **options)
    whole = rerank(gateway, ["a cat", " ".join(kept)], query)
    assert cut.json()["usage"] == whole.json()["usage"]
    assert scores(cut) == pytest.approx(scores(whole), abs=0.05)
    assert {each["document"]["text"] for each in cut.json()["results"]} == {"a cat", LONG}


@pytest.mark.parametrize("text", [LONG, "Unaffable 🦙 cafés, 你好! " * 200, "🦙 " * 999], ids=len)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_query_and_a_long_document_share_the_room(gateway, text, side):
    answer = rerank(gateway, [text], text, truncate_prompt_tokens=64, truncation_side=side).json()
    assert 48 < answer["usage"]["prompt_tokens"] <= 64


@pytest.mark.parametrize(
    ("options", "code", "param"),
    [
        ({}, "context_length_exceeded", "documents[0]"),
        ({"truncate": "NONE", "truncation_side": "left"}, "context_length_exceeded", "documents[0]"),
        ({"truncate_prompt_tokens": -2}, "invalid_request", "truncate_prompt_tokens"),
        ({"max_tokens_per_doc": "9"}, "invalid_request", "max_tokens_per_doc"),
        ({"truncation_side": "middle"}, "invalid_request", "truncation_side"),
    ],
)
def test_nothing_is_cut_unasked(gateway, options, code, param):
    error = read(rerank(gateway, [LONG], **options)).error
    assert (error["code"], error["param"]) == (code, param)


def test_coheres_sdk_gets_long_documents_ranked_with_scores_from_0_to_1(gateway):
    client, documents = cohere.ClientV2("any", base_url=gateway.url), ["bananas are yellow", LONG, START]
    logits = scores(rerank(gateway, documents, truncate=True))
    ranked = client.rerank(model="rerank", query=QUERY, documents=documents, top_n=2)
    assert [each.index for each in ranked.results] == [*logits][:2]
    for each in ranked.results:
        assert each.relevance_score == pytest.approx(1 / (1 + math.exp(-logits[each.index])), abs=0.01)
    short = client.rerank(model="rerank", query=QUERY, documents=[LONG, START], max_tokens_per_doc=4).results
    assert short[0].relevance_score == pytest.approx(short[1].relevance_score, abs=0.01)
    with pytest.raises(cohere.NotFoundError, match="model_not_found"):
        client.rerank(model="other", query=QUERY, documents=documents)


def test_a_front_cuts_to_the_batch_that_a_remote_server_hides(fetched):
    with bare_server(None, "-m", str(fetched[RERANK]), "--reranking", "-b", "128", "-ub", "128") as server:
        models = {"rerank": {"urls": [f"http://127.0.0.1:{server.port}"]}}
        with (
            Served({"models": models, "cluster_secret": SECRET}, key=SECRET) as node,
            Served(front_config([node.url])) as front,
        ):
            body = {"model": "rerank", "query": QUERY, "documents": [LONG], "return_documents": True}
            response = front.post("/v2/rerank", body)
    assert response.json()["usage"]["prompt_tokens"] == 128
    assert response.json()["results"][0]["document"]["text"] == LONG
    assert response.headers["X-Gateway-Truncated-Inputs"] == "1"


@pytest.mark.parametrize(("unrelated", "expected"), [(0.001, 0.75), (-9, 1 / (1 + math.exp(-0.75)))])
def test_a_score_between_0_and_1_is_converted_only_if_the_model_gives_logits(unrelated, expected):
    """Scripted, since no real reranker at hand gives probabilities. It gets the options, too."""
    asked = []

    class Reranker(BaseHTTPRequestHandler):
        def do_GET(self, answer=b'{"data": [{"id": "far"}]}'):
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def do_POST(self):
            asked.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            result = {"index": 0, "relevance_score": 0.75 if body["query"] == QUERY else unrelated}
            self.do_GET(json.dumps({"results": [result], "usage": {"prompt_tokens": 9}}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Reranker) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        far = {"api": "openai", "kind": "rerank", "urls": [f"http://127.0.0.1:{server.server_port}"]}
        with Served({"models": {"far": far}}) as served:
            body = {"model": "far", "query": QUERY, "documents": [LONG]}
            found = [scores(served.post("/v2/rerank", body))[0] for _ in range(2)]
        server.shutdown()
    assert found == pytest.approx([expected] * 2)
    assert [each.get("max_tokens_per_doc") for each in asked] == [None, None, None]
    assert asked[0]["documents"] == [LONG]
