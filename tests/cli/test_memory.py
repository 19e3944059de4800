import psutil

from tests.support.served import Served, until

MIB = 2**20


def test_the_memory_of_a_burst_is_given_back():
    with Served({"models": {"chat": {"urls": ["http://127.0.0.1:1"]}}}) as served:
        process = psutil.Process(served.process.pid)
        before = process.memory_info().rss
        assert served.post("/v1/embeddings", {"model": "absent", "input": ["x" * 1000] * 20_000}).is_error
        assert process.memory_info().rss > before + 30 * MIB
        until(lambda: process.memory_info().rss < before + 10 * MIB)
