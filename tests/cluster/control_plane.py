"""Kubernetes' control plane, on loopback."""

import base64
import http.client
import json
import secrets
import ssl
import subprocess
from contextlib import closing, suppress

from services import TOOLS, Service, ask, free_ports

from harness import PATIENCE, REPOSITORY

CHART = REPOSITORY / "deploy/helm/sandboxd"


class Kubernetes(Service):
    """kube-apiserver on etcd."""

    def create(self):
        (self.port, clients, peers), self.token = free_ports(3), secrets.token_hex()
        store, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
        urls = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}", f"--listen-peer-urls={peer}"]
        urls += [f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
        self.await_ready(self.spawn(TOOLS / "etcd", *urls), lambda: ask(clients, "/health")[0] == 200)

        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", "key.pem", "-out", "certificate.pem"]
        name = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
        assert self.spawn("/usr/bin/openssl", "req", "-x509", *key, *name).wait() == 0
        (self.directory / "tokens").write_text(f"{self.token},tests,tests,system:masters\n")
        flags = {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": "certificate.pem",
            "tls-private-key-file": "key.pem",
            "token-auth-file": "tokens",
            "service-account-issuer": "https://issuer.invalid",
            "service-account-key-file": "key.pem",
            "service-account-signing-key-file": "key.pem",
            "service-cluster-ip-range": "10.0.0.0/24",
            "allow-privileged": "true",
            "kubelet-preferred-address-types": "Hostname",
        }
        server = self.spawn(TOOLS / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items()))
        self.await_ready(server, self._is_ready)

    def start_controllers(self):
        """With these, a StatefulSet gets pods, and a pod a node."""
        (self.directory / "kubeconfig").write_text(self.kubeconfig("127.0.0.1"))
        common = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self.spawn(TOOLS / "kube-controller-manager", *common, "--node-monitor-grace-period=10m")
        self.spawn(TOOLS / "kube-scheduler", *common)

    def kubeconfig(self, address):
        trusted = base64.b64encode((self.directory / "certificate.pem").read_bytes()).decode()
        server = {"server": f"https://{address}:{self.port}", "tls-server-name": "127.0.0.1"}
        return json.dumps(
            {
                "clusters": [{"name": "tests", "cluster": server | {"certificate-authority-data": trusted}}],
                "users": [{"name": "tests", "user": {"token": self.token}}],
                "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
                "current-context": "tests",
            }
        )

    def kubectl(self, *words, check=True):
        command = [REPOSITORY / "target/kubelet/bin/kubectl", "--kubeconfig=kubeconfig", *words]
        done = subprocess.run(command, cwd=self.directory, env={"HOME": "."}, capture_output=True, text=True)
        assert not check or done.returncode == 0, f"kubectl {words}: {done.stdout}{done.stderr}"
        return done

    def api(self, path, body=None):
        tls = ssl.create_default_context(cafile=self.directory / "certificate.pem")
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        with closing(http.client.HTTPSConnection("127.0.0.1", self.port, timeout=PATIENCE, context=tls)) as server:
            server.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            answer = server.getresponse()
            text = answer.read().decode()
        assert answer.status < 300, text
        return json.loads(text) if text.startswith("{") else text

    def helm(self, *words, values):
        variables = {
            "HOME": str(self.directory),
            "HELM_KUBEAPISERVER": f"https://127.0.0.1:{self.port}",
            "HELM_KUBETOKEN": self.token,
            "HELM_KUBECAFILE": str(self.directory / "certificate.pem"),
        }
        command = [TOOLS / "helm", *words, CHART, "--values=-"]
        return subprocess.run(command, input=json.dumps(values), env=variables, capture_output=True, text=True)

    def _is_ready(self):
        with suppress(OSError, AssertionError):
            return self.api("/readyz") == "ok"
