"""HTTPS: to clients, to the gateway's own commands, and between a front and its nodes."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from gateway.cli.main import main
from tests.support.answers import chat, stream
from tests.support.certificates import Authority
from tests.support.cluster import SECRET, front_config, states
from tests.support.models.puppet import puppet_model
from tests.support.served import Served, until

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


def trusting(ca, served):
    served.http.close()
    served.http = httpx.Client(
        base_url=served.url, timeout=60, headers=served.http.headers, trust_env=False, verify=ca.trust()
    )
    until(lambda: served.http.get("/ready").status_code == 200)
    return served


@pytest.fixture(scope="module")
def node(ca):
    config = {"models": {"chat": puppet_model()}, "cluster_secret": SECRET, "tls": ca.issue("first")}
    with Served(config, key=SECRET, wait_ready=False) as served:
        yield trusting(ca, served)


def presented(ca, served):
    with (
        socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as plain,
        ca.trust().wrap_socket(plain, server_hostname="127.0.0.1") as secure,
    ):
        return secure.getpeercert()["subject"][0][0][1]


def test_a_renewed_certificate_is_taken_up_only_once_it_is_whole(ca, node):
    def kept():
        return node.log.count("the old certificate stays in use")

    assert stream(node, CHAT, chat()).text and presented(ca, node) == "first"
    with pytest.raises(httpx.TransportError):
        httpx.get(node.url.replace("https", "http") + "/health", trust_env=False)
    live, new = node.config["tls"], ca.issue("second")
    whole = Path(new["cert"]).read_text()
    for number, written in enumerate((whole[:300], whole), 1):  # cut short, and then without its key
        Path(live["cert"]).write_text(written)
        until(lambda number=number: kept() == number)
        assert presented(ca, node) == "first"
    assert "not this certificate's" in node.http.get("/status").json()["events"][0]["message"]
    shutil.copy(new["key"], live["key"])
    until(lambda: presented(ca, node) == "second")
    assert stream(node, CHAT, chat()).text


def test_a_front_reaches_only_nodes_that_its_ca_has_signed_and_follows_that_file(ca, node, tmp_path):
    other = Authority(tmp_path)
    config = front_config([node.url], tls={"ca": str(other.cert)})
    with Served(config, wait_ready=False) as front:
        until(lambda: states(front) == {node.url: "failed"})
        until(lambda: "certificate verify failed" in front.log)
        other.cert.write_text(other.cert.read_text() + ca.cert.read_text())
        until(lambda: states(front) == {node.url: "ready"})
        assert stream(front, CHAT, chat()).text
        assert until(lambda: front.http.get("/admin/logs?model=chat").json()["logs"])


def test_the_commands_reach_a_gateway_whose_certificate_is_for_its_public_name(
    ca, tmp_path, capsys, monkeypatch
):
    def run(*words, code=0):
        assert main([*words, "--config", str(file)]) == code
        return "".join(capsys.readouterr())

    file = tmp_path / "gateway.yaml"
    config = {"models": {"chat": puppet_model()}, "tls": ca.issue("public", "DNS:localhost")}
    with Served(config, wait_ready=False) as served:
        config["port"] = httpx.URL(served.url).port
        named = f"https://localhost:{config['port']}"
        until(lambda: f"curl {named}/v1/" in served.log)
        file.write_text(json.dumps(config))
        assert "node, ready" in run("status") and "total" in run("usage") and "No keys" in run("keys", "list")
        assert f"{named}/v1" in run("connect", "codex")
        assert "SSL_CERT_FILE" in run("status", "--url", named, code=1)
        monkeypatch.setenv("SSL_CERT_FILE", str(ca.cert))
        assert "node, ready" in run("status", "--url", named)
        file.write_text(json.dumps(config | {"tls": ca.issue("another", "DNS:localhost")}))
        assert "certificate verify failed" in (said := run("status", code=1)) and "`tls.cert`" in said
        file.write_text(json.dumps(config | {"tls": ca.issue("half") | {"key": config["tls"]["key"]}}))
        assert "not this certificate's" in run("status", code=1)


def test_faulty_files_are_named_by_check_config_and_at_the_start(ca, tmp_path, capfd):
    good, other, file = ca.issue("good"), ca.issue("other"), tmp_path / "gateway.yaml"
    for command in (
        ["pkey", "-in", good["key"], "-aes128", "-passout", "pass:word", "-out", "locked.key"],
        ["x509", "-in", good["cert"], "-signkey", good["key"], "-days", "-1", "-out", "expired.crt"],
    ):
        subprocess.run(["openssl", *command], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "cut.key").write_text(Path(good["key"]).read_text()[:90])
    (tmp_path / "windows.pem").write_text(
        "\ufeff" + "".join(Path(each).read_text() for each in good.values()), newline="\r\n"
    )
    for tls, fault in (
        ({"cert": good["cert"]}, "give both `cert` and `key`"),
        (good | {"cert": "absent.pem"}, "absent.pem: No such file"),
        (good | {"key": other["key"]}, "the key is not this certificate's"),
        ({"cert": good["key"], "key": good["cert"]}, "holds no certificate"),
        (good | {"key": "cut.key"}, "cut short"),
        (good | {"key": "locked.key"}, "has a passphrase"),
        (good | {"cert": "expired.crt"}, "expired on"),
        ({"ca": good["key"]}, "tls.ca"),
    ):
        file.write_text(json.dumps(front_config(["https://127.0.0.1:1"], port=0, tls=tls)))
        assert main(["check-config", str(file)]) == 1 and fault in capfd.readouterr().err, fault
    file.write_text(json.dumps({"port": 0, "tls": good | {"key": other["key"]}}))
    started = subprocess.run(
        [sys.executable, "-m", "gateway", "serve", "--config", file], capture_output=True, timeout=60
    )
    assert (
        started.returncode == 1 and started.stderr.startswith(b"tls: ") and b"Traceback" not in started.stderr
    )
    file.write_text(json.dumps({"tls": {"cert": "windows.pem", "key": "windows.pem"}}))
    assert main(["check-config", str(file)]) == 0
