"""The chart's pod under a real kubelet and containerd. scripts/test-kubelet runs this.

The control plane, PostgreSQL and the bucket run here, in a network namespace of their own. The guest is the node.
"""

import hashlib
import io
import json
import shlex
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from control_plane import Kubernetes
from services import ObjectStore, Postgres, running

from footprint import leave_the_network
from harness import BINARY, REPOSITORY

FOLDER = REPOSITORY / "target/kubelet"
#: The guest's own address, and the host's as the guest sees it.
NODE, HOST = "10.0.2.15", "10.0.2.2"
KUBELET_PORT = 10250
POD = "sandboxd-0"
PATIENCE = 400
CONFIG = """
[commands]
allow = ["cat", "dd", "sleep"]
[profiles.default.limits]
memory = "128MiB"
"""


def assemble_images():
    """One like deploy/Containerfile's, with the README's examples, and one that holds a pod's namespaces."""
    own = io.BytesIO()
    with tarfile.open(fileobj=own, mode="w") as layer:
        layer.add(BINARY, "usr/bin/sandboxd")
        for name in ("report.py", "sales.csv"):
            layer.add(REPOSITORY / "examples" / name, f"examples/{name}")
    files = {"base.tar": (FOLDER / "base.tar").read_bytes(), "own.tar": own.getvalue()}
    layers, manifest = list(files), []
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(it).hexdigest()}" for it in files.values()]}
    for name, entrypoint in (
        ("sandboxd", ["sandboxd"]),
        ("pause", ["sh", "-c", "trap exit TERM; sleep infinity & wait"]),
    ):
        config = {"Entrypoint": entrypoint, "Env": ["PATH=/usr/sbin:/usr/bin"]}
        files[name] = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs, "config": config}).encode()
        manifest.append({"Config": name, "RepoTags": [f"local.test/{name}:1"], "Layers": layers})
    files["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(FOLDER / "images.tar", "w") as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def boot_node(stack, kubernetes, *ports):
    line = ["scripts/guest/run-kubelet", kubernetes.kubeconfig(HOST), str(FOLDER / "images.tar"), *map(str, ports)]
    command = [REPOSITORY / "scripts/test-guest", "--ports", str(KUBELET_PORT), "--exec", shlex.join(line)]
    log = stack.enter_context((FOLDER / "node.log").open("w"))
    guest = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
    stack.callback(guest.terminate)
    return guest


def install(kubernetes, postgres, objects):
    """As the manual says, with a folder of the node for the volume."""
    kubectl = kubernetes.kubectl
    kubectl("create", "secret", "tls", "tls", "--cert=certificate.pem", "--key=key.pem")
    kubectl("create", "secret", "generic", "database", f"--from-literal=password={postgres.password}")
    variables = objects.env | {"AWS_ENDPOINT": f"http://{NODE}:{objects.port}"}
    kubectl(
        "create", "secret", "generic", "bucket", *(f"--from-literal={it}={value}" for it, value in variables.items())
    )
    folder = {"path": "/var/lib/volume", "type": "DirectoryOrCreate"}
    volume = {"capacity": {"storage": "100Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": folder}
    kubernetes.api("/api/v1/persistentvolumes", {"metadata": {"name": "state"}, "spec": volume})
    database = postgres.url(postgres.new_database()).replace("127.0.0.1", NODE)
    values = {
        "image": {"repository": "local.test/sandboxd", "tag": "1"},
        "replicas": 1,
        "database": {"url": database, "passwordSecret": "database"},
        "artifacts": {"url": "s3://artifacts", "credentialsSecret": "bucket"},
        "tlsSecret": "tls",
        "resources": {"requests": {"cpu": "500m", "memory": "512Mi"}},
        "cluster": {"lease": "2m", "restartGrace": "20m"},
        "config": CONFIG,
    }
    done = kubernetes.helm("install", "sandboxd", values=values)
    assert done.returncode == 0, done.stderr


class Pod:
    def __init__(self, kubernetes, guest):
        self.kubectl, self._guest = kubernetes.kubectl, guest

    def until(self, what, condition):
        print(f"waiting until {what}", flush=True)
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            assert self._guest.poll() is None and time.monotonic() < deadline, f"gave up; see {FOLDER}/node.log"
            assert self._field("containerStatuses[0].restartCount") in ("", "0"), "the daemon has failed"
            time.sleep(2)
        return value

    def is_ready(self):
        return self._field("containerStatuses[0].ready") == "true"

    def sh(self, line, check=True):
        return self.kubectl("exec", POD, "--", "sh", "-ec", f"cd /tmp; {line}", check=check)

    def calls(self, flags=""):
        return json.loads(self.sh(f"sandboxd --json calls list {flags}").stdout)

    def _field(self, path):
        return self.kubectl("get", "pod", POD, f"--output=jsonpath={{.status.{path}}}", check=False).stdout


def check_main_job(pod, background):
    job = "--stage /examples/sales.csv --stage /examples/report.py --fetch report.md -- python3 report.py sales.csv"
    running = background.submit(pod.sh, f"sandboxd run -c job {job}; cat report.md")
    [call] = pod.until("the job is pending", lambda: (running.done() and running.result()) or pod.calls("--pending"))
    pod.sh(f"sandboxd calls approve --yes {call['id']}")
    assert "# Sales report" in running.result().stdout


def check_memory_limit(pod):
    pod.sh("sandboxd run -c job -- dd if=/dev/zero of=/dev/null bs=200M count=1", check=False)
    assert pod.calls()[0]["outcome"] == "out_of_memory"
    assert pod.is_ready()


def check_drain(pod, background):
    """A command that is running ends by itself, and the next pod has the workspace."""
    background.submit(pod.sh, "sandboxd run -c job -- sleep 60", check=False)
    call = pod.until("a command runs", lambda: next((it for it in pod.calls() if it["state"] == "running"), None))
    draining = background.submit(pod.kubectl, "drain", "localhost", "--delete-emptydir-data")
    pod.until("the pod is not ready", lambda: (draining.done() and draining.result()) or not pod.is_ready())
    assert not draining.done(), "the pod did not wait for its command"
    draining.result()
    pod.kubectl("uncordon", "localhost")
    pod.until("the next pod is ready", pod.is_ready)
    assert [it["outcome"] for it in pod.calls() if it["id"] == call["id"]] == ["exited"]
    assert "# Sales report" in pod.sh("sandboxd run -c job -- cat report.md").stdout


def main():
    assemble_images()
    leave_the_network()
    with ThreadPoolExecutor() as background, ExitStack() as stack:
        kubernetes, postgres, objects = (
            stack.enter_context(running(service)) for service in (Kubernetes(), Postgres("fsync=off"), ObjectStore())
        )
        kubernetes.start_controllers()
        pod = Pod(kubernetes, boot_node(stack, kubernetes, postgres.port, objects.port))
        install(kubernetes, postgres, objects)
        try:
            pod.until("the pod is ready", pod.is_ready)
            check_main_job(pod, background)
            check_memory_limit(pod)
            check_drain(pod, background)
        except BaseException:
            for words in (["describe", "pod", POD], ["logs", POD, "--tail=50"]):
                print(kubernetes.kubectl(*words, check=False).stdout)
            raise
    print("test-kubelet: passed")


main()
