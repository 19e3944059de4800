import pytest

from tests.support.pretend import Gpus


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """`gpus("CUDA0:24000")` gives such cards to every llama.cpp that this test starts."""

    def install(cards, hollow=True):
        installed = Gpus(tmp_path, cards, hollow)
        for name, value in installed.env.items():
            monkeypatch.setenv(name, value)
        return installed

    return install
