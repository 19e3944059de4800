"""The chart on a real API server, and a front that has only the chart's service account."""

import asyncio
import base64
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from gateway.cluster import kubernetes
from gateway.config.settings import Kubernetes
from gateway.core.status import State
from tests.support.answers import chat, stream
from tests.support.certificates import Authority
from tests.support.cluster import SECRET, node, served_by, states
from tests.support.models.puppet import puppet_model
from tests.support.served import Served, until
from tests.support.services.kube import READY, TERMINATING, UNREADY, ControlPlane

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "llama-gateway"
NAMESPACE, ACCOUNT = "inference", "llama-gateway-front"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.run("kubectl", "create", "namespace", NAMESPACE)
        level = "pod-security.kubernetes.io/enforce=restricted"
        plane.run("kubectl", "label", "namespace", NAMESPACE, level)
        plane.run("helm", "install", "llama-gateway", CHART, "-n", NAMESPACE, "--set", "valkey.enabled=true")
        yield plane


@pytest.fixture(scope="module")
def token(cluster):
    return cluster.run("kubectl", "create", "token", ACCOUNT, "-n", NAMESPACE).stdout.strip()


def test_the_restricted_level_admits_the_pods_of_the_chart(cluster):
    def try_pod(spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        dry_run = ["create", "-n", NAMESPACE, "--dry-run=server", "--validate=false", "-f", "-"]
        return cluster.run("kubectl", *dry_run, given=pod, check=False)

    specs = [each["spec"]["template"]["spec"] for each in cluster.get(NAMESPACE, "deployments")["items"]]
    assert [(done.returncode, done.stderr) for done in map(try_pod, specs)] == [(0, ""), (0, "")]
    [valkey] = cluster.get(NAMESPACE, "statefulsets")["items"]
    admitted = try_pod(valkey["spec"]["template"]["spec"] | {"volumes": [{"name": "data", "emptyDir": {}}]})
    assert (admitted.returncode, admitted.stderr) == (0, "")
    assert "violates PodSecurity" in try_pod(specs[0] | {"securityContext": {}}).stderr


def test_the_front_may_only_read_slices_of_its_namespace(cluster, token):
    def may(*action):
        return cluster.run("kubectl", "auth", "can-i", *action, "--token", token, check=False).stdout.strip()

    assert may("watch", "endpointslices", "-n", NAMESPACE) == "yes"
    assert may("watch", "endpointslices", "-n", "default") == "no"
    assert may("create", "endpointslices", "-n", NAMESPACE) == "no"
    assert may("get", "secrets", "-n", NAMESPACE) == "no"


async def test_a_pod_finds_its_credentials_and_its_namespace(cluster, token, tmp_path, monkeypatch):
    mounted = {"token": token, "ca.crt": cluster.certificate.read_text(), "namespace": NAMESPACE}
    for name, content in mounted.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    lists = asyncio.Queue()
    watch = asyncio.create_task(kubernetes.SliceWatch(Kubernetes(service="other"), lists.put_nowait).run())
    async with asyncio.timeout(30):
        assert await lists.get() == {}
        cluster.publish(NAMESPACE, "other", "other", "http://127.0.0.1:1", UNREADY)
        assert await lists.get() == {"http://127.0.0.1:1": State.STARTING}
    watch.cancel()
    await asyncio.gather(watch, return_exceptions=True)


def test_nodes_are_called_by_https_under_one_name_whatever_their_addresses(cluster, token, tmp_path):
    ca = Authority(tmp_path)
    models = {"models": {"chat": puppet_model()}, "cluster_secret": SECRET}
    config = {"kubernetes": {"service": "secure", "namespace": NAMESPACE, "tls_name": "nodes"}}
    config |= {"tls": {"ca": str(ca.cert)}, "cluster_secret": SECRET}
    with (
        Served(models | {"tls": ca.issue("ours", "DNS:nodes")}, wait_ready=False) as ours,
        Served(models | {"tls": ca.issue("other", "DNS:other")}, wait_ready=False) as other,
    ):
        for name, each in (("ours", ours), ("other", other)):
            cluster.publish(NAMESPACE, "secure", name, each.url, READY)
        with Served(config, {"KUBECONFIG": str(cluster.kubeconfig("front", token))}) as front:
            assert states(front) == {ours.url: "ready", other.url: "failed"}
            assert stream(front, "/v1/chat/completions", chat()).text


@contextlib.contextmanager
def streaming_load(front, clients=2):
    """Gives the answers so far. Each request opens a conversation of its own, so all nodes get some."""
    answers, stop, numbers = [], threading.Event(), itertools.count()

    def client():
        while not stop.is_set():
            body = chat(f"Count from {next(numbers)}.", max_tokens=12, ignore_eos=True)
            answers.append(stream(front, "/v1/chat/completions", body))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    for each in running:
        each.result()


@pytest.mark.timeout(600)  # six servers, which a busy machine starts slowly
def test_no_request_fails_while_nodes_and_the_api_server_come_and_go(cluster, token, fetched):
    entries = cluster.get(NAMESPACE, "secret", "llama-gateway")["data"]
    secret = {name: base64.b64decode(value).decode() for name, value in entries.items()}
    config = yaml.safe_load(cluster.get(NAMESPACE, "configmap", ACCOUNT)["data"]["gateway.yaml"])
    env = {
        "KUBECONFIG": str(cluster.kubeconfig("front", token)),
        "LLAMA_GATEWAY_CLUSTER_SECRET": secret["cluster-secret"],
    }
    front = Served(config | {"host": "127.0.0.1", "port": 0}, env, key=secret["api-keys"])
    # Only an admin sees the nodes' URLs.
    for name, value in (secret | {"api-keys": f"{secret['api-keys']} admin=true\n"}).items():
        (front.folder / name).write_text(value)

    with contextlib.ExitStack() as running:
        nodes = {name: running.enter_context(node(secret["cluster-secret"])) for name in ("a", "b", "c")}
        drained, killed, added = nodes.values()

        def publish(name, conditions):
            cluster.publish(NAMESPACE, config["kubernetes"]["service"], name, nodes[name].url, conditions)

        def await_more(answers):
            enough = len(answers) + 3
            until(lambda: len(answers) >= enough)

        publish("a", READY)
        publish("b", READY)
        publish("c", UNREADY)
        running.enter_context(front)
        assert states(front) == {drained.url: "ready", killed.url: "ready", added.url: "starting"}

        with streaming_load(front) as answers:
            cluster.kill_api()
            await_more(answers)
            cluster.start_api()

            assert served_by(added) == 0
            publish("c", READY)
            until(lambda: served_by(added))

            publish("a", TERMINATING)
            until(lambda: states(front)[drained.url] == "draining")
            drained.process.terminate()
            assert drained.process.wait(60) == 0
            cluster.run("kubectl", "delete", "endpointslice", "a", "-n", NAMESPACE)
            until(lambda: drained.url not in states(front))
            assert front.metric("resumes_total") == front.metric("retries_total") == 0

            until(lambda: killed.model("chat")["busy"])
            killed.process.kill()
            until(lambda: front.metric("backend_restarts_total", reason="lost"))
            await_more(answers)

        assert {(each.status, each.code, each.finish, each.done) for each in answers} == {
            (200, None, "length", True)
        }
        assert states(front) == {killed.url: "failed", added.url: "ready"}
        assert front.metric("backend_restarts_total", reason="lost") == 1
