import asyncio

import pytest

from gateway.store import conda
from gateway.store.store import Store


@pytest.fixture(scope="session")
def helm():
    prefix = Store().root / "tools" / "helm"
    asyncio.run(conda.install(["kubernetes-helm"], prefix))
    return prefix / "bin" / "helm"
