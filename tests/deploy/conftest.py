import asyncio

import pytest

from gateway.library import conda
from gateway.library.store import Store


@pytest.fixture(scope="session")
def helm():
    prefix = Store().root / "tools" / "helm"
    asyncio.run(conda.install(["kubernetes-helm"], prefix))
    return prefix / "bin" / "helm"
