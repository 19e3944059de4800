"""A real Kubernetes control plane on loopback: etcd and kube-apiserver, with RBAC and Pod Security on.

There is no kubelet and no controller, so a test plays their part and writes the EndpointSlices.
"""

import asyncio
import json
import os
import secrets
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import httpx

from gateway.library import conda
from gateway.library.store import Store
from tests.support.served import until

PACKAGES = ["etcd", "kubernetes-server", "kubernetes-client", "kubernetes-helm"]
READY = {"ready": True, "serving": True, "terminating": False}
UNREADY = {"ready": False, "serving": False, "terminating": False}
TERMINATING = {"ready": False, "serving": True, "terminating": True}


class ControlPlane:
    """A context manager. Its files go in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.certificate, self._key = folder / "tls.crt", folder / "tls.key"
        self._tools = Store().root / "tools" / "kubernetes"
        self.port, self._etcd_port, self._peer_port = _free_ports(3)
        self._token = secrets.token_hex(16)
        self._processes = {}

    def __enter__(self):
        asyncio.run(conda.install(PACKAGES, self._tools))
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
        )
        files = ["-keyout", self._key, "-out", self.certificate]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self._admin = self.kubeconfig("admin", self._token)
        clients, peers = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{self._peer_port}"
        try:
            self._spawn(
                "etcd",
                data_dir=self.folder / "etcd",
                listen_client_urls=clients,
                advertise_client_urls=clients,
                listen_peer_urls=peers,
                initial_advertise_peer_urls=peers,
                initial_cluster=f"default={peers}",
            )
            self.start_api()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc):
        for name in list(self._processes):
            self._kill(name)

    def start_api(self):
        self._spawn(
            "kube-apiserver",
            etcd_servers=f"http://127.0.0.1:{self._etcd_port}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",
            tls_cert_file=self.certificate,
            tls_private_key_file=self._key,
            token_auth_file=self.folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=self.certificate,
            service_account_signing_key_file=self._key,
            service_cluster_ip_range="10.96.0.0/24",
        )
        until(self._is_ready, 120)

    def kill_api(self):
        self._kill("kube-apiserver")

    def kubeconfig(self, user, token):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.certificate)}
        return write_kubeconfig(self.folder / f"{user}.kubeconfig", cluster, {"token": token})

    def run(self, program, *args, given=None, check=True):
        """Runs kubectl or helm as the administrator, with `given` as JSON on its input."""
        done = subprocess.run(
            [self._tools / "bin" / program, *map(str, args)],
            input=json.dumps(given),
            env={"PATH": os.environ["PATH"], "HOME": str(self.folder), "KUBECONFIG": str(self._admin)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def get(self, namespace, *what):
        return json.loads(self.run("kubectl", "get", "-n", namespace, *what, "-o", "json").stdout)

    def publish(self, namespace, service, name, url, conditions):
        """A slice for one node. Only the type FQDN may point at loopback."""
        address = urlsplit(url)
        slice_ = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "FQDN",
            "ports": [{"name": "http", "port": address.port}],
            "endpoints": [{"addresses": [address.hostname], "conditions": conditions}],
        }
        self.run("kubectl", "apply", "-n", namespace, "--validate=false", "-f", "-", given=slice_)

    def _spawn(self, program, **flags):
        args = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (self.folder / f"{program}.log").open("ab") as log:
            command = [self._tools / "bin" / program, *args]
            self._processes[program] = subprocess.Popen(command, stdout=log, stderr=log)

    def _kill(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()

    def _is_ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{program}.log").read_text()[-3000:]
        try:
            return httpx.get(
                f"https://127.0.0.1:{self.port}/readyz",
                headers={"Authorization": f"Bearer {self._token}"},
                verify=ssl.create_default_context(cafile=self.certificate),
                trust_env=False,
            ).is_success
        except httpx.TransportError:
            return False


def write_kubeconfig(file, cluster, user, **context):
    content = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "it",
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"} | context}],
    }
    file.write_text(json.dumps(content))
    file.chmod(0o600)
    return file


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
