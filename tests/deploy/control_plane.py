"""A real kube-apiserver and etcd on loopback. No kubelet acts on what they hold."""

import http.client
import json
import secrets
import shutil
import ssl
from contextlib import closing, suppress
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from deploy.kubelet import Program
from kvstore.tools.local_redis import free_port


class ControlPlane:
    def __init__(self, folder, cleanup):
        self._port, self._token = free_port(), secrets.token_hex(16)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca")
        served = authority.issue_cert("127.0.0.1")
        served.private_key_and_cert_chain_pem.write_to_path(folder / "served")
        self._tls = ssl.create_default_context(cafile=folder / "ca")
        (folder / "tokens").write_text(f"{self._token},test,test,system:masters\n")
        signing_key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "signing").write_bytes(signing_key)
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        etcd = [
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ]
        apiserver = [
            "kube-apiserver",
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self._port}",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--tls-cert-file={folder}/served",
            f"--tls-private-key-file={folder}/served",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={folder}/signing",
            f"--service-account-signing-key-file={folder}/signing",
            # It waits for a controller to make each namespace's default account.
            "--disable-admission-plugins=ServiceAccount",
        ]
        cleanup.enter_context(Program(etcd, folder / "etcd.log"))
        program = cleanup.enter_context(Program(apiserver, folder / "apiserver.log"))
        program.wait_for(lambda: self.answers("/readyz"), 120)
        self.kubeconfig = self._write_kubeconfig(folder)

    def start(self, name, *flags):
        """A controller manager or a scheduler, from the API server's own release."""
        beside = Path(shutil.which("kube-apiserver")).resolve().with_name(name)
        alone = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        return Program([beside, *alone, *flags], self.kubeconfig.with_name(f"{name}.log"))

    def read(self, path):
        status, text = self.call("GET", path)
        assert status == 200, text
        return json.loads(text)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self._port, context=self._tls, timeout=60
        )
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def answers(self, path):
        with suppress(OSError):
            return self.call("GET", path)[0] == 200

    def create(self, thing, dry_run=False):
        """The reason if it is refused. Unknown fields are."""
        version, kind = thing["apiVersion"], thing["kind"].lower()
        path = f"/apis/{version}" if "/" in version else f"/api/{version}"
        if namespace := thing["metadata"].get("namespace"):
            path += f"/namespaces/{namespace}"
        path += f"/{kind[:-1]}ies" if kind.endswith("y") else f"/{kind}s"
        status, text = self.call(
            "POST", f"{path}?fieldValidation=Strict{'&dryRun=All' * dry_run}", thing
        )
        return "" if status == 201 else text

    def _write_kubeconfig(self, folder):
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": "ca"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (file := folder / "kubeconfig").touch(0o600)
        file.write_text(json.dumps(config))
        return file
