"""A real API server takes the chart, and the daemon takes the chart's configuration."""

import subprocess

import pytest
from control_plane import Kubernetes
from services import running

from harness import BINARY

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
