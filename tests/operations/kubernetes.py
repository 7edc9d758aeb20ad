"""The manifests as Kustomize renders them, and a real API server with no node behind it."""

import contextlib
import gzip
import json
import os
import secrets
from functools import cache
from pathlib import Path

import pytest
import yaml

from deployments.cluster.local.ports import free_ports
from tests.cluster.cluster import until
from tests.operations.programs import ROOT, output, run, running

OVERLAYS = sorted(path.name for path in (ROOT / "k8s" / "overlays").iterdir())
CRDS_VARIABLE = "DEGAS_TEST_CRDS"
_CRDS = ("ray.io_rayservices", "monitoring.coreos.com_podmonitors", "monitoring.coreos.com_prometheusrules")


@cache
def _rendered(folder):
    return output("kubectl", "kustomize", folder)


def objects(overlay):
    """`overlay` is one's name, or a folder."""
    return list(yaml.safe_load_all(_rendered(ROOT / "k8s" / "overlays" / overlay)))


def only(kind, found):
    (one,) = [each for each in found if each["kind"] == kind]
    return one


def groups(service):
    cluster = service["spec"]["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"]} | {each["groupName"]: each for each in cluster["workerGroupSpecs"]}


def container(group):
    return group["template"]["spec"]["containers"][0]


def pods(service):
    """By group, with the labels and the autoscaler's container that KubeRay adds."""
    made = {}
    for name, group in groups(service).items():
        template = json.loads(json.dumps(group["template"]))
        added = {"ray.io/node-type": "worker", "ray.io/group": name}
        if name == "head":
            added = {"ray.io/node-type": "head", "ray.io/group": "headgroup"}
            security = service["spec"]["rayClusterConfig"]["autoscalerOptions"]["securityContext"]
            autoscaler = {"name": "autoscaler", "image": container(group)["image"], "securityContext": security}
            template["spec"]["containers"].append(autoscaler)
        labels = template["metadata"]["labels"] | added
        metadata = {"name": name, "namespace": service["metadata"]["namespace"], "labels": labels}
        made[name] = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return made


def serve_config(service):
    return yaml.safe_load(service["spec"]["serveConfigV2"])


def crds():
    if not (folder := os.environ.get(CRDS_VARIABLE)):
        pytest.skip(f"set {CRDS_VARIABLE} to a folder with the CRDs of KubeRay and prometheus-operator")
    plain = [Path(folder, f"{name}.yaml") for name in _CRDS]
    texts = (each.read_bytes() if each.exists() else gzip.decompress(Path(f"{each}.gz").read_bytes()) for each in plain)
    return b"\n---\n".join(texts).decode()


class ApiServer:
    def __init__(self, folder, port, token):
        self._flags = [
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={folder / 'apiserver.crt'}",
            f"--token={token}",
            f"--cache-dir={folder / 'cache'}",
            f"--kubeconfig={os.devnull}",
        ]

    def kubectl(self, *arguments, text=None):
        return run("kubectl", *self._flags, *arguments, text=text)

    def must(self, *arguments, text=None):
        return output("kubectl", *self._flags, *arguments, text=text)

    def dry_run(self, found):
        flags = "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"
        return self.kubectl("apply", *flags, "-f", "-", text="\n".join(map(json.dumps, found)))


@contextlib.contextmanager
def api_server(folder):
    definitions, token = crds(), secrets.token_hex(16)
    *stores, port = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in stores)
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    etcd = {
        "data-dir": "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    output("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    server = {
        "etcd-servers": clients,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # no controller is there to make the default one
    }
    with running("etcd", folder, etcd) as check_etcd, running("kube-apiserver", folder, server) as check_server:
        api = ApiServer(folder, port, token)
        until(lambda: check_etcd() or check_server() or api.kubectl("get", "--raw", "/readyz").returncode == 0)
        api.must("apply", "--server-side", "-f", "-", text=definitions)
        # It fails at once on a definition that has no status yet.
        until(
            lambda: check_server() or api.kubectl("wait", "--for=condition=Established", "crd", "--all").returncode == 0
        )
        yield api
