"""A real API server takes the chart, and the daemon takes the chart's configuration. No kubelet runs it."""

import http.client
import json
import secrets
import ssl
import subprocess
from contextlib import closing, suppress

import pytest
from services import TOOLS, Service, ask, free_ports, running

from harness import BINARY, PATIENCE, REPOSITORY

CHART = REPOSITORY / "deploy/helm/sandboxd"
LEAST = {
    "image": {"repository": "sandboxd"},
    "database": {"url": "postgres://sandboxd@database.invalid/sandboxd"},
    "artifacts": {"url": "s3://artifacts"},
    "tlsSecret": "tls",
}
MOST = LEAST | {
    "image": {"repository": "sandboxd", "tag": "1", "pullSecrets": ["pull"]},
    "database": LEAST["database"] | {"passwordSecret": "database"},
    "artifacts": LEAST["artifacts"] | {"credentialsSecret": "bucket"},
    "consoleUrl": "https://sandboxd.example.org:8443",
    "mcpUrl": "https://sandboxd.example.org:8444",
    "linksUrl": "https://links.example.net:8445",
    "e2b": True,
    "storage": {"min_free": "5GiB", "image_files": 3_000_000},
    "config": """
[profiles.default]
network.allow = ["git.example.org"]
secrets.GIT_TOKEN = { file = "secrets/git/token", hosts = ["git.example.org"], header = "Authorization" }
""",
    "fileSecrets": {"git": ["token"]},
    "env": {"AWS_REGION": "eu-west-1", "AWS_ALLOW_HTTP": False},
    "ipv6": True,
    "volume": {"storageClass": "local"},
    "maxUnavailable": "10%",
    "serviceAccountName": "default",
    "podAnnotations": {"example.org/port": 9464},
    "nodeSelector": {"pool": "sandboxes"},
    "tolerations": [{"key": "sandboxes", "operator": "Exists"}],
}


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
        }
        server = self.spawn(TOOLS / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items()))
        self.await_ready(server, self._is_ready)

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


@pytest.fixture(scope="module")
def kubernetes():
    with running(Kubernetes()) as kubernetes:
        yield kubernetes


@pytest.mark.parametrize(("space", "values"), [("least", LEAST), ("most", MOST)])
def test_the_chart_installs_and_upgrades(kubernetes, tmp_path, space, values):
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    kubernetes.api("/api/v1/namespaces", {"metadata": {"name": space, "labels": labels}})
    core = f"/api/v1/namespaces/{space}"
    kubernetes.api(f"{core}/serviceaccounts", {"metadata": {"name": "default"}})
    for words in (["install"], ["upgrade", "--set=replicas=5,cluster.lease=1m"]):
        done = kubernetes.helm(*words, f"--namespace={space}", "sandboxd", values=values)
        assert done.returncode == 0 and not done.stderr, done.stderr
    assert {it["type"] for it in kubernetes.api(f"{core}/secrets")["items"]} == {"helm.sh/release.v1"}
    budget = kubernetes.api(f"/apis/policy/v1/namespaces/{space}/poddisruptionbudgets/sandboxd")["spec"]
    nodes = kubernetes.api(f"/apis/apps/v1/namespaces/{space}/statefulsets/sandboxd")["spec"]
    assert (nodes["replicas"], budget["selector"]) == (5, nodes["selector"])

    # A pod is checked more closely than its template, so this makes one as the controller would.
    pod, [claim] = nodes["template"], nodes["volumeClaimTemplates"]
    pod["metadata"]["name"] = "sandboxd-0"
    pod["spec"]["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": "state"}})
    kubernetes.api(f"{core}/persistentvolumeclaims?fieldValidation=Strict", claim)
    [container] = kubernetes.api(f"{core}/pods?fieldValidation=Strict", pod)["spec"]["containers"]
    services = kubernetes.api(f"{core}/services")["items"]
    targets = {port["targetPort"] for service in services for port in service["spec"]["ports"]}
    assert targets == {port["name"] for port in container["ports"]} - {"cluster"}

    for source in pod["spec"]["volumes"][0]["projected"]["sources"]:
        for item in source.get("secret", {}).get("items", []):
            (tmp_path / item["path"]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / item["path"]).write_text("stand-in")
    (tmp_path / "sandboxd.toml").write_text(kubernetes.api(f"{core}/configmaps/sandboxd")["data"]["sandboxd.toml"])
    subprocess.run([BINARY, "config", "check", tmp_path / "sandboxd.toml"], check=True)
    for words in (container["args"], container["lifecycle"]["preStop"]["exec"]["command"][3:]):
        subprocess.run([BINARY, *words, "--help"], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"tlsSecret": ""}, "tlsSecret is required"),
        ({"database": {"url": "postgres://user:word@database.invalid/sandboxd"}}, "no password"),
        ({"database": {"url": "postgres://database.invalid:5432/sandboxd?password=word"}}, "no password"),
    ],
)
def test_values_that_would_not_do_are_refused(kubernetes, change, complaint):
    assert complaint in kubernetes.helm("template", values=LEAST | change).stderr
