"""A BERT reranker gives the scores of transformers 5.27.1, in float32. The tolerance allows for Q8_0."""

import pytest

from tests.support.answers import read
from tests.support.served import ONE_THREAD, RERANK, Served

QUERY = "How many people live in Berlin?"
CENSUS = "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers."
SCORES = {
    CENSUS: 8.607,
    "Berlin is well known for its museums.": -4.32,
    "Bananas are yellow.": -11.066,
    QUERY: 5.123,
    "Unaffable cafés in Berlin seat 12 people, 你好!": 4.272,
    "About four million.": -0.707,
    " ": -9.262,
}
TOKENS = 130  # of all the pairs


def check(served, model):
    answer = served.post("/v1/rerank", {"model": model, "query": QUERY, "documents": [*SCORES]}).json()
    found = {[*SCORES][each["index"]]: each["relevance_score"] for each in answer["results"]}
    assert found == pytest.approx(SCORES, abs=0.15)
    assert [*found] == sorted(SCORES, key=SCORES.get, reverse=True)
    assert answer["usage"]["prompt_tokens"] == TOKENS


@pytest.mark.parametrize("build", ["gateway", "old_gateway"])
def test_scores_and_order_are_those_of_the_original(request, build):
    check(request.getfixturevalue(build), "rerank")


def test_texts_come_back_as_they_were_sent(gateway):
    answer = gateway.post("/v1/rerank", {"query": QUERY, "texts": [*SCORES], "return_text": True}).json()
    assert {each["text"]: each["score"] for each in answer} == pytest.approx(SCORES, abs=0.15)


def test_a_file_from_elsewhere_is_mended_or_refused_although_the_cache_takes_no_copy(fetched, tmp_path):
    headless = tmp_path / "headless.gguf"
    headless.write_bytes(fetched[RERANK].read_bytes().replace(b"cls.weight", b"any.weight", 1))
    (home := tmp_path / "llama-gateway" / "v1").mkdir(parents=True)
    (home / "rerankers").touch()
    files = {"whole": fetched[RERANK], "headless": headless}
    models = {name: {"source": str(file), "args": ONE_THREAD} for name, file in files.items()}
    config = {"llama_server": str(fetched[None].server), "models": models}
    with Served(config, env={"XDG_CACHE_HOME": str(tmp_path)}) as served:
        check(served, "whole")
        refusal = read(served.post("/v1/rerank", {"model": "headless", "query": "a", "documents": ["a"]}))
    assert "lacks BERT's pooler" in refusal.error["message"]
