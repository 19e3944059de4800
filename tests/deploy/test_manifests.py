"""The chart as helm renders it, the plain manifest, and the compose file."""

import base64
import configparser
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from gateway.accounts.access import Access
from gateway.accounts.store import default_folder
from gateway.cli.main import build_parser, main
from gateway.config.load import ENV_PREFIX, Sources
from gateway.config.settings import Timeouts
from gateway.config.tls import server_context
from gateway.library.store import default_root
from tests.chaos.neighbour import MEMORY_BOUND
from tests.support.certificates import Authority
from tests.support.served import Served
from tests.support.services.valkey import Valkey

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/llama-gateway"
COMPOSE = ROOT / "deploy/compose"
GPU = yaml.safe_load((ROOT / "deploy/helm/gpu-values.yaml").read_text())
FRONT, NODE = "llama-gateway-front", "llama-gateway-node-default"


def expanded(text, environ):
    return re.sub(r"\$\((\w+)\)", lambda found: environ[found[1]], text)


class Objects(list):
    def __init__(self, text):
        super().__init__(filter(None, yaml.safe_load_all(text)))

    def of(self, kind):
        return {each["metadata"]["name"]: each for each in self if each["kind"] == kind}

    def pod(self, name):
        return self.of("Deployment")[name]["spec"]["template"]["spec"]

    def selected(self, labels):
        return {
            name
            for name, each in self.of("Deployment").items()
            if labels.items() <= each["spec"]["template"]["metadata"]["labels"].items()
        }

    def mount(self, name, folder):
        """Does a kubelet's part: fills `folder` as the config volume, and returns the config's sources."""
        pod = self.pod(name)
        secrets = {
            name: {key: base64.b64decode(value).decode() for key, value in each["data"].items()}
            for name, each in self.of("Secret").items()
        }
        files = {}
        for source in pod["volumes"][0]["projected"]["sources"]:
            if "configMap" in source:
                files |= self.of("ConfigMap")[source["configMap"]["name"]]["data"]
            else:
                data, items = secrets[source["secret"]["name"]], source["secret"].get("items")
                files |= {item["path"]: data[item["key"]] for item in items} if items else data
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        container = pod["containers"][0]
        environ = {}
        for each in container.get("env", ()):
            if "value" in each:
                environ[each["name"]] = expanded(each["value"], environ)
            elif not (reference := each["valueFrom"]["secretKeyRef"]).get("optional"):
                environ[each["name"]] = secrets[reference["name"]][reference["key"]]
        inside = Path(container["args"][-1]).relative_to(container["volumeMounts"][0]["mountPath"])
        return Sources(folder / inside, environ)


@pytest.fixture(scope="module")
def template(helm):
    def run(values, release="llama-gateway"):
        command = [helm, "template", release, CHART, "--namespace", "ai", "--values", "-"]
        return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def render(template):
    def run(values, **options):
        done = template(values, **options)
        assert done.returncode == 0, done.stderr
        return Objects(done.stdout)

    return run


@pytest.fixture(scope="module")
def default(render):
    return render({})


@pytest.fixture(scope="module")
def gpu(render):
    return render(GPU)


@pytest.fixture(scope="module")
def quickstart():
    secret = {
        "kind": "Secret",
        "metadata": {"name": "llama-gateway"},
        "data": {"api-keys": "YS1rZXktZm9yLXRlc3Rz"},
    }
    objects = Objects((ROOT / "deploy/kubernetes/quickstart.yaml").read_text())
    objects.append(secret)
    return objects


@pytest.fixture(params=["default", "gpu", "quickstart"])
def objects(request):
    return request.getfixturevalue(request.param)


def check_config(sources, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(sources.environ))
    return main(["check-config", str(sources.file)])


@pytest.mark.parametrize("values", [{}, GPU], ids=["default", "gpu"])
def test_the_chart_lints(helm, values):
    command = [helm, "lint", "--strict", CHART, "--values", "-"]
    subprocess.run(command, input=yaml.safe_dump(values), text=True, check=True)


def test_every_pods_config_passes_check_config(objects, tmp_path, monkeypatch, capsys):
    for name in objects.of("Deployment"):
        assert check_config(objects.mount(name, tmp_path / name), monkeypatch) == 0
        assert f"{name}/gateway.yaml: ok" in capsys.readouterr().out


def test_pods_are_confined_and_outlast_their_drain(objects, tmp_path):
    for name in objects.of("Deployment"):
        pod, settings = objects.pod(name), objects.mount(name, tmp_path / name).load()
        [container] = pod["containers"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert pod["automountServiceAccountToken"] is settings.is_front
        assert pod["enableServiceLinks"] is False
        assert (settings.host, settings.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
        paths = [
            container[f"{each}Probe"]["httpGet"]["path"] for each in ("startup", "liveness", "readiness")
        ]
        assert paths == ["/health", "/health", "/ready"]
        delay = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        assert pod["terminationGracePeriodSeconds"] > delay + settings.timeouts.drain


def test_a_longer_drain_lengthens_the_grace_period(render, tmp_path):
    objects = render({"drain": {"seconds": 900}, "node": {"config": {"timeouts": {"stall": "2m"}}}})
    assert objects.mount(NODE, tmp_path).load().timeouts == Timeouts(drain=900, stall=120)
    assert objects.pod(NODE)["terminationGracePeriodSeconds"] > 910


def test_fronts_watch_the_service_of_every_pool_and_clients_reach_only_fronts(gpu, tmp_path):
    watched, services = gpu.mount(FRONT, tmp_path).load().kubernetes, gpu.of("Service")
    nodes = services[watched.service]
    assert (watched.namespace, watched.port) == ("ai", nodes["spec"]["ports"][0]["name"])
    assert gpu.selected(nodes["spec"]["selector"]) == {"llama-gateway-node-chat", "llama-gateway-node-embed"}
    assert gpu.selected(services["llama-gateway"]["spec"]["selector"]) == {FRONT}
    for name, budget in gpu.of("PodDisruptionBudget").items():
        assert gpu.selected(budget["spec"]["selector"]["matchLabels"]) == {name}
    assert gpu.of("PodDisruptionBudget").keys() == gpu.of("Deployment").keys()


def test_each_key_opens_only_its_own_door(default, tmp_path):
    front, node = (default.mount(name, tmp_path / name).load() for name in (FRONT, NODE))

    def caller(settings, entry):
        return Access(settings).identify({"X-Api-Key": (tmp_path / FRONT / entry).read_text()})

    assert caller(front, "api-keys").may_use("chat")
    assert caller(node, "cluster-secret").front and front.cluster_secret == node.cluster_secret
    for settings in (front, node):
        scraper = caller(settings, "metrics-key")
        assert scraper.keyed and not scraper.admin and not scraper.may_use("chat")
    assert sorted(path.name for path in (tmp_path / NODE).iterdir()) == ["gateway.yaml", "metrics-key"]


def test_given_keys_and_secrets_are_used(render, tmp_path):
    settings = render({"auth": {"apiKeys": ["one", "two"]}}).mount(FRONT, tmp_path).load()
    assert [key.key.get_secret_value() for key in settings.api_keys[1:]] == ["one", "two"]
    objects = render({"auth": {"existingSecret": "mine"}})
    assert not objects.of("Secret")
    assert objects.pod(FRONT)["volumes"][0]["projected"]["sources"][1] == {"secret": {"name": "mine"}}


def test_a_node_gets_the_key_files_that_it_names_and_no_others(render, tmp_path):
    keys = [{"name": "ops", "key_file": "ops-key", "admin": True}]
    elsewhere = [{"name": "a", "key_file": "/vault/a"}, {"name": "b", "key_env": "B"}]
    pools = {"default": {"config": {"api_keys": keys}}, "other": {"config": {"api_keys": elsewhere}}}
    objects = render({"auth": {"existingSecret": "mine"}, "pools": pools})
    entries = ("api-keys", "cluster-secret", "metrics-key", "ops-key")
    data = {entry: base64.b64encode(entry.encode() * 4) for entry in entries}
    objects.append({"kind": "Secret", "metadata": {"name": "mine"}, "data": data})
    settings = objects.mount(NODE, tmp_path).load()
    assert Access(settings).identify({"X-Api-Key": "ops-key" * 4}).admin
    assert {path.name for path in tmp_path.iterdir()} == {"gateway.yaml", "metrics-key", "ops-key"}
    secret = objects.pod("llama-gateway-node-other")["volumes"][0]["projected"]["sources"][1]["secret"]
    assert [item["key"] for item in secret["items"]] == ["metrics-key"]


@pytest.mark.parametrize("fronts_too", [False, True])
def test_with_a_certificate_fronts_probes_and_prometheus_use_https(render, tmp_path, fronts_too):
    monitoring = {"serviceMonitor": {"enabled": True}}
    objects = render({"tls": {"secret": "issued", "front": fronts_too}, "monitoring": monitoring})
    ca = Authority(tmp_path)
    files = zip(("ca.crt", "tls.crt", "tls.key"), (ca.cert, *ca.issue("nodes").values()), strict=True)
    data = {entry: base64.b64encode(Path(file).read_bytes()) for entry, file in files}
    objects.append({"kind": "Secret", "metadata": {"name": "issued"}, "data": data})
    [scrape] = objects.of("ServiceMonitor")["llama-gateway"]["spec"]["endpoints"]
    [by_https] = [each["regex"] for each in scrape["relabelings"] if each["targetLabel"] == "__scheme__"]
    for name, role, serves in ((NODE, "node", True), (FRONT, "front", fronts_too)):
        sources = objects.mount(name, tmp_path / name)
        settings, container = sources.load(), objects.pod(name)["containers"][0]
        assert bool(server_context(settings.tls)) == (tmp_path / name / "tls/tls.key").exists() == serves
        probes = (container[f"{each}Probe"]["httpGet"] for each in ("startup", "liveness", "readiness"))
        assert {each.get("scheme") for each in probes} == {"HTTPS" if serves else None}
        assert bool(re.fullmatch(by_https, role)) == serves
    assert settings.tls.ca.read_text() == ca.cert.read_text()
    assert settings.kubernetes.tls_name == scrape["tlsConfig"]["serverName"] == "llama-gateway-nodes"


def test_a_value_left_blank_is_empty(render, default):
    client = {"podSelector": {}}
    policy = {"monitoring": None, "clients": [client]}
    objects = render({"networkPolicy": policy, "front": {"config": None}, "node": {"config": None}})
    assert objects.of("NetworkPolicy")[FRONT]["spec"]["ingress"][0]["from"] == [client]
    assert objects.of("ConfigMap") == default.of("ConfigMap")


def test_a_dot_in_the_release_stays_out_of_service_names(render):
    services = render({}, release="my.rel").of("Service")
    assert set(services) == {"my-rel-llama-gateway", "my-rel-llama-gateway-nodes"}


def test_a_pool_changes_the_node_values_and_leaves_other_pools_alone(gpu):
    chat, embed = (gpu.pod(f"llama-gateway-node-{name}") for name in ("chat", "embed"))
    for key in ("runtimeClassName", "nodeSelector", "tolerations"):
        assert chat[key] == GPU["pools"]["chat"][key] and key not in embed
    assert chat["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert [pod["containers"][0]["image"].rpartition("-")[2] for pod in (chat, embed)] == ["cuda", "cpu"]
    assert chat["volumes"][2] == {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}}
    assert embed["volumes"][2] == {"name": "cache", "emptyDir": {}}
    assert embed["containers"][0]["env"][1]["name"] == "HF_TOKEN"


def test_a_pools_zero_or_false_wins_and_its_cache_replaces(render):
    pool = {
        "replicas": 0,
        "disruptionBudget": {"enabled": False},
        "cache": {"emptyDir": {"sizeLimit": "1Gi"}},
    }
    pool |= {"rollout": {"maxSurge": 0, "maxUnavailable": 1}, "tolerations": []}
    node = {"cache": {"persistentVolumeClaim": {"claimName": "models"}}, "tolerations": [{"key": "gpu"}]}
    objects = render({"node": node, "pools": {"default": pool}})
    spec = objects.of("Deployment")[NODE]["spec"]
    assert (spec["replicas"], spec["strategy"]["rollingUpdate"]) == (0, pool["rollout"])
    assert list(objects.of("PodDisruptionBudget")) == [FRONT]
    assert objects.pod(NODE)["volumes"][2] == {"name": "cache"} | pool["cache"]
    assert "tolerations" not in objects.pod(NODE)


def test_a_prompt_cache_gets_a_volume(render):
    claim = {"persistentVolumeClaim": {"claimName": "prompts"}}
    pools = {
        "bare": {"config": {"prompt_cache": "20GiB"}},
        "kept": {"config": {"prompt_cache": {"size": "1GiB", "max_age": "1d"}}, "promptCache": claim},
        "none": {},
    }
    objects = render({"pools": pools})
    bare, kept, none = (NODE.replace("default", pool) for pool in pools)
    assert objects.pod(bare)["volumes"][-1] == {"name": "prompts", "emptyDir": {}}
    assert objects.pod(kept)["volumes"][-1] == {"name": "prompts"} | claim
    assert objects.pod(kept)["containers"][0]["volumeMounts"][-1] == {
        "name": "prompts",
        "mountPath": "/prompts",
    }
    assert "prompts" not in [each["name"] for each in objects.pod(none)["volumes"]]
    configs = [yaml.safe_load(objects.of("ConfigMap")[name]["data"]["gateway.yaml"]) for name in (bare, kept)]
    assert [each["prompt_cache"] for each in configs] == [
        {"size": "20GiB", "dir": "/prompts"},
        {"size": "1GiB", "max_age": "1d", "dir": "/prompts"},
    ]


def test_large_numbers_and_odd_text_reach_the_config_unchanged(render, tmp_path):
    model = {
        "source": "hf:a/b",
        "context": 1048576,
        "validate": False,
        "args": ["--x", "{{ a }}: #\n'", "0.10"],
    }
    objects = render({"node": {"config": {"limits": {"body": 268435456}, "models": {"no": model}}}})
    settings = objects.mount(NODE, tmp_path).load()
    found = settings.models["no"]
    assert (found.context, found.checked, list(found.args)) == (1048576, False, model["args"])
    assert settings.limits.body == 268435456


def test_an_autoscaled_pool_follows_its_queue_and_has_no_fixed_count(gpu):
    [(name, scaler)] = gpu.of("HorizontalPodAutoscaler").items()
    assert "replicas" not in gpu.of("Deployment")[name]["spec"]
    targets = {each["pods"]["metric"]["name"]: each["pods"]["target"] for each in scaler["spec"]["metrics"]}
    assert {name: target["averageValue"] for name, target in targets.items()} == {
        "llama_gateway_queue_depth": "2",
        "llama_gateway_slots_busy": "6",
    }


def test_only_fronts_and_monitoring_reach_nodes(default, render):
    policy = default.of("NetworkPolicy")["llama-gateway-nodes"]["spec"]
    [fronts, monitoring] = policy["ingress"][0]["from"]
    assert default.selected(policy["podSelector"]["matchLabels"]) == {NODE}
    assert default.selected(fronts["podSelector"]["matchLabels"]) == {FRONT}
    assert policy["policyTypes"] == ["Ingress"]

    client = {"podSelector": {"matchLabels": {"app": "shop"}}}
    policies = render({"networkPolicy": {"clients": [client], "nodeEgress": []}}).of("NetworkPolicy")
    assert policies[FRONT]["spec"]["ingress"][0]["from"] == [client, monitoring]
    assert policies["llama-gateway-nodes"]["spec"]["policyTypes"] == ["Ingress", "Egress"]


def test_the_charts_valkey_keeps_the_usage_of_its_fronts_alone(render, default, tmp_path):
    objects, name = render({"valkey": {"enabled": True}}), "llama-gateway-valkey"
    template = objects.of("StatefulSet")[name]["spec"]["template"]
    [server], environ = template["spec"]["containers"], objects.mount(FRONT, tmp_path / FRONT).environ
    assert objects.of("Service")[name]["spec"]["selector"] == template["metadata"]["labels"]
    [allowed] = objects.of("NetworkPolicy")[name]["spec"]["ingress"][0]["from"]
    assert objects.selected(allowed["podSelector"]["matchLabels"]) == {FRONT}
    assert server["env"][0] in objects.pod(FRONT)["containers"][0]["env"]
    assert objects.mount(NODE, tmp_path / NODE).load().state == Path("/tmp/state")
    assert not default.of("StatefulSet")
    with Valkey(tmp_path, [expanded(arg, environ) for arg in server["args"]]) as valkey:
        url = environ["LLAMA_GATEWAY_STATE"].replace(f"{name}:6379", valkey.address)
        with Served({}, env={"LLAMA_GATEWAY_STATE": url}) as front:
            assert front.http.get("/usage").json()["usage"] == []
        with Served({"state": valkey.url}, wait_ready=False) as stranger:
            assert stranger.http.get("/usage").status_code == 503


def test_a_key_in_the_values_may_have_a_name(render, tmp_path):
    settings = render({"auth": {"apiKeys": ["one name=ann tokens=1M/day"]}}).mount(FRONT, tmp_path).load()
    assert (settings.api_keys[1].name, settings.api_keys[1].limits.tokens) == ("ann", (10**6, "day"))


def test_the_systemd_unit_outlasts_the_drain_and_may_write_where_the_gateway_does(monkeypatch):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "deploy/systemd/llama-gateway.service")
    service = unit["Service"]
    for variable in service["Environment"].split():
        monkeypatch.setenv(*variable.split("="))
    assert default_root() == Path("/var/cache", service["CacheDirectory"])
    assert default_folder() == Path("/var/lib", service["StateDirectory"])
    assert service.getint("TimeoutStopSec") > Timeouts().drain
    assert build_parser().parse_args(service["ExecStart"].split()[1:]).command == "serve"


def test_a_releases_alerts_watch_its_own_targets(gpu):
    [endpoint] = gpu.of("ServiceMonitor")["llama-gateway"]["spec"]["endpoints"]
    labels = {each["targetLabel"]: each for each in endpoint["relabelings"]}
    job, [group] = labels["job"]["replacement"], gpu.of("PrometheusRule")["llama-gateway"]["spec"]["groups"]
    assert "role" in labels and group["rules"]
    for rule in group["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count(f'{{job="{job}"')
    shipped = {path.name: path.read_text() for path in (CHART / "files/dashboards").iterdir()}
    assert gpu.of("ConfigMap")["llama-gateway-dashboards"]["data"] == shipped


def test_long_names_fit_and_stay_apart(render):
    one, two = (render({"pools": {"p" * 20: {}}}, release="r" * 52 + end) for end in "ab")
    names = [{each["metadata"]["name"] for each in objects} for objects in (one, two)]
    assert max(map(len, names[0])) <= 63 and not names[0] & names[1]


@pytest.mark.parametrize(
    ("values", "says"),
    [
        ({"pools": {"gpu": {"replica": 2}}}, "replica"),
        ({"pools": {"Big_GPU": {}}}, "Big_GPU"),
        ({"node": {"image": {"variant": "rocm"}}}, "vulkan"),
        ({"node": {"config": {"Port": 9000}}}, "service.port"),
        ({"node": {"config": {"timeouts": {"drain": "5m"}}}}, "drain.seconds"),
        ({"node": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above"),
        ({"node": {"rollout": {"maxSurge": 0}}}, "maxUnavailable"),
        ({"front": {"config": {"api_keys": ["secret"]}}}, "auth.apiKeys"),
        ({"front": {"config": {"api_keys": [{"key": "secret"}]}}}, "auth.apiKeys"),
        ({"front": {"config": {"models": {"chat": {"source": "hf:a/b"}}}}}, "node.config"),
        ({"auth": {"existingSecret": "mine", "apiKeys": ["one"]}}, "either"),
        ({"auth": {"apiKeys": ["#read-as-a-comment"]}}, "apiKeys"),
    ],
)
def test_faulty_values_are_refused_with_the_cause(template, values, says):
    done = template(values)
    assert done.returncode and says in done.stderr


def test_the_compose_files_configs_are_valid(monkeypatch):
    services = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
    mounted = [each.partition(":")[0] for service in services.values() for each in service["volumes"]]
    assert [path for path in mounted if path[0] == "." and not (COMPOSE / path).exists()] == []
    environ = {ENV_PREFIX + "HOST": "0.0.0.0", ENV_PREFIX + "API_KEYS": "key"}
    assert check_config(Sources(COMPOSE / "gateway/gateway.yaml", environ), monkeypatch) == 0
    subprocess.run(["promtool", "check", "config", "--syntax-only", COMPOSE / "prometheus.yaml"], check=True)


def test_images_are_named_for_the_packages_version(objects):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    images = [objects.pod(name)["containers"][0]["image"] for name in objects.of("Deployment")]
    images.append(yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]["gateway"]["image"])
    assert all(image.startswith(f"llama-gateway:{version}-") for image in images)


def test_a_front_has_memory_for_the_stated_bound_and_its_streams(default):
    (container,) = default.of("Deployment")[FRONT]["spec"]["template"]["spec"]["containers"]
    gibibytes = int(container["resources"]["limits"]["memory"].removesuffix("Gi"))
    assert gibibytes * 2**30 >= MEMORY_BOUND + 5000 * 75 * 1024
