"""A real API server that knows KubeRay's schema. No operator or pod runs."""

import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trustme
import yaml

from serve_app.cluster.launch.ports import reserve_port
from tests.support.processes import running
from tests.support.programs import need
from tests.support.server import wait_for


def service_in(text):
    (service,) = (each for each in yaml.safe_load_all(text) if each["kind"] == "RayService")
    return service


def with_config_read(service):
    service["spec"]["serveConfigV2"] = yaml.safe_load(service["spec"]["serveConfigV2"])
    return service


def pod_templates(service):
    cluster = service["spec"]["rayClusterConfig"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


@contextmanager
def api_server(folder):
    """Gives a function that runs kubectl, or helm, against it."""
    crd = os.environ.get("FOREBAY_KUBERAY_CRD")
    if not crd or not Path(crd).is_file():
        pytest.skip("FOREBAY_KUBERAY_CRD does not name KubeRay's RayService CRD file")
    token, authority = secrets.token_hex(), trustme.CA()
    port, store, peer = (
        reserve_port(),
        f"http://127.0.0.1:{reserve_port()}",
        f"http://127.0.0.1:{reserve_port()}",
    )
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "key")
    etcd = f"""--data-dir={folder}/etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    server = f"""--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --tls-cert-file={folder}/key --tls-private-key-file={folder}/key --token-auth-file={folder}/tokens
        --service-account-key-file={folder}/key --service-account-signing-key-file={folder}/key
        --service-account-issuer=forebay --disable-admission-plugins=ServiceAccount"""
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/ca"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    env = os.environ | {"KUBECONFIG": f"{folder}/kubeconfig", "HOME": str(folder)}

    def run(arguments, text=None, program="kubectl"):
        command = [need(program), *arguments.split()]
        return subprocess.run(command, input=text, text=True, capture_output=True, timeout=120, env=env)

    with ExitStack() as stack:
        stack.enter_context(running([need("etcd"), *etcd.split()], folder / "etcd.log"))
        stack.enter_context(running([need("kube-apiserver"), *server.split()], folder / "server.log"))
        wait_for(lambda: run("get namespace default").returncode == 0)
        run("create -f -", Path(crd).read_text()).check_returncode()
        run("label namespace default pod-security.kubernetes.io/enforce=restricted").check_returncode()
        wait_for(lambda: run("get rayservices").returncode == 0)
        yield run


def assert_accepted(kubectl, text):
    # The CRD checks a pod template's form only. Its pods get Kubernetes' own rules.
    pods = [
        {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": {**pod["metadata"], "name": f"pod-{number}"}}
        for number, pod in enumerate(pod_templates(service_in(text)))
    ]
    result = kubectl(
        "create --dry-run=server --validate=strict -f -", f"{text}\n---\n{yaml.safe_dump_all(pods)}"
    )
    assert (result.returncode, result.stderr) == (0, "")
