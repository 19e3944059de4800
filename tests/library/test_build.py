"""`engine build`, with cmake and ninja, on a tiny project in llama.cpp's shape."""

import asyncio
import hashlib
import os

import pytest

from gateway.cli.main import main
from gateway.core.errors import GatewayError
from gateway.library.engines import inventory, source
from gateway.library.engines.build import build
from gateway.library.store import Store
from tests.library.release_site import ReleaseSite, tar

PROJECT = {
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.14)
project(tiny C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(llama help.c)
add_custom_target(gate COMMAND sh -c "cat $GATE" VERBATIM DEPENDS llama)
foreach(program llama-server llama-fit-params llama-quantize)
  add_executable(${program} main.c)
  target_link_libraries(${program} llama)
  add_dependencies(${program} gate)
endforeach()
""",
    "help.c": 'const char *help(void) { return "--ctx-size --fit"; }',
    "main.c": """#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
const char *help(void);
int main(int count, char **words) {
  if (count > 2) execv(words[0] = getenv("REAL_SERVER"), words);
  puts(help());
}
""",
    "ggml/include/ggml.h": "",
}


@pytest.fixture
def site(monkeypatch, tmp_path, fetched):
    with ReleaseSite() as site:
        monkeypatch.setenv("REAL_SERVER", str(fetched[None].server))  # which runs the trial's model
        monkeypatch.setenv("LLAMA_GATEWAY_RELEASES_URL", site.url)
        monkeypatch.setenv("PIP_INDEX_URL", f"{site.url}/simple")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("GATE", os.devnull)
        yield site
        site.shutdown()


async def test_a_build_resumes_and_is_not_repeated(site, tmp_path, monkeypatch):
    engines, steps = Store().engines, []
    site.pages["/tarball/v1.0.0"] = tar(PROJECT | {".git": "gitdir: nowhere"})
    os.mkfifo(gate := tmp_path / "gate")
    monkeypatch.setenv("GATE", str(gate))
    first = asyncio.create_task(build(engines.inventory, "v1.0.0", 1, 0, steps.append))
    with await asyncio.to_thread(gate.open, "w"):  # which waits until the library is compiled
        first.cancel()
        await asyncio.wait([first])
    assert engines.find(None) is None
    total = steps[-1].total
    monkeypatch.setenv("GATE", os.devnull)
    assert await build(engines.inventory, "v1.0.0", 1, 0, steps.append) == "v1.0.0-local"
    assert steps[-1].done == steps[-1].total == total - 2
    engine = await engines.use("v1.0.0-local")  # which runs it, away from where it was compiled
    assert engine == engines.find("v1.0.0")
    assert (engine.library.parent.parent / "include/ggml.h").exists()
    steps.clear()
    assert await build(engines.inventory, "v1.0.0", 1, 0, steps.append) == engine.name
    assert (steps, site.asked) == ([], ["/tarball/v1.0.0"])

    if inventory.vector_instructions():
        monkeypatch.setattr(inventory, "vector_instructions", tuple)  # a lesser CPU shares the cache
        assert engines.find(None) is None


def test_a_folder_is_only_read_and_an_edit_gives_a_new_engine(site, tmp_path, capsys):
    folder = tmp_path / "My Fork"
    for name, text in (PROJECT | {"main.c": "not C"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    files = set(folder.rglob("*"))
    assert main(["engine", "build", str(folder)]) == 1
    assert "main.c:1" in capsys.readouterr().err
    found = []
    for edit in ("", "// edited"):
        (folder / "main.c").write_text(PROJECT["main.c"] + edit)
        assert main(["engine", "build", str(folder)]) == 0
        found.append(Store().engines.find(None))
    assert found[0].name == "my-fork-local" != found[1].name
    assert found[0].server.exists()
    assert set(folder.rglob("*")) == files


def test_the_pinned_source_comes_from_the_package_index_by_its_hash(site, tmp_path, monkeypatch):
    package, target = tar(PROJECT, "package/vendor/llama.cpp/"), tmp_path / "source"
    site.pages["/simple/llama-cpp-python/"] = b'<a href="/llama_cpp_python-0.3.38.tar.gz">it</a>'
    site.pages["/llama_cpp_python-0.3.38.tar.gz"] = package
    with pytest.raises(GatewayError, match="SHA-256"):
        source.fetch_source(tmp_path, lambda step: None, target=str(target), tag="v1.0.0")
    with pytest.raises(GatewayError, match=r"404.*source of b1\b"):
        source.fetch_source(tmp_path, lambda step: None, target=str(target), tag="b1")
    monkeypatch.setattr(source, "PACKAGE_SHA256", hashlib.sha256(package).hexdigest())
    source.fetch_source(tmp_path, lambda step: None, target=str(target), tag="v1.0.0")
    assert (target / "main.c").read_text() == PROJECT["main.c"]


def test_the_index_is_that_of_pips_config(tmp_path, monkeypatch):
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "pip.conf").write_bytes(
        b"\xef\xbb\xbf[install]\r\nindex-url = http://u:1%40@mirror/simple\r\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert source.index_urls() == ["http://u:1%40@mirror/simple"]
