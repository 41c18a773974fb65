"""etcd, the API server and the controller manager, as plain processes on loopback."""

import base64
import http.client
import json
import os
import secrets
import ssl
import subprocess
from collections import Counter
from pathlib import Path

from hack import tools
from hack.cluster import pki
from hack.cluster.layout import API_PORT, HUB_ADDRESS, SERVICE_NETWORK
from hack.errors import SetupError
from hack.waiting import wait_for

_ETCD = "http://127.0.0.1:2379"
#: What service accounts write. Only operators have one here.
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {
            "level": "Metadata",
            "userGroups": ["system:serviceaccounts"],
            "verbs": ["create", "update", "patch", "delete", "deletecollection"],
        }
    ],
}


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder, self.admin_token = folder, secrets.token_hex(16)
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        files = pki.generate() | {
            "tokens.csv": f"{self.admin_token},admin,admin,system:masters\n",
            "audit.json": json.dumps(_AUDIT_POLICY),
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        self.trust = ssl.create_default_context(cafile=folder / "ca.crt")
        self.admin = self.kubeconfig("admin", self.admin_token)

    def kubeconfig(self, name: str, token: str, port: int = API_PORT) -> Path:
        authority = base64.b64encode((self.folder / "ca.crt").read_bytes()).decode()
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def start_etcd(self) -> None:
        self._start(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={_ETCD}",
            f"--advertise-client-urls={_ETCD}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            "--logger=zap",
        )

    def start_api_server(self) -> None:
        self._start(
            "kube-apiserver",
            f"--etcd-servers={_ETCD}",
            "--bind-address=127.0.0.1",
            f"--advertise-address={HUB_ADDRESS}",  # never used, but loopback is refused
            f"--secure-port={API_PORT}",
            f"--service-cluster-ip-range={SERVICE_NETWORK}",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--token-auth-file=tokens.csv",
            "--tls-cert-file=api.crt",
            "--tls-private-key-file=api.key",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-account-key-file=signer.key",
            "--service-account-signing-key-file=signer.key",
            "--audit-policy-file=audit.json",
            "--audit-log-path=audit.log",
            "--audit-log-maxsize=4096",
        )
        wait_for(self._is_ready, "the API server", timeout=180)

    def start_controller_manager(self) -> None:
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.admin}",
            "--leader-elect=false",
            "--secure-port=0",
            # With no kubelets, the first would find every node dead. The second needs host folders.
            "--controllers=*,-node-lifecycle-controller,-persistentvolume-binder-controller,"
            "-persistentvolume-attach-detach-controller,-persistentvolume-expander-controller",
        )

    def kill(self, program: str) -> None:
        process = self._running.pop(program)
        process.kill()
        process.wait()

    def stop(self) -> None:
        for program in reversed(list(self._running)):
            self.kill(program)

    def writes(self) -> Counter[str]:
        """The operators' attempts to write so far, by resource, from the API server's own log."""
        *lines, _unfinished = (self.folder / "audit.log").read_text().split("\n")
        targets = (json.loads(line)["objectRef"] for line in lines)
        return Counter(
            "/".join(filter(None, (target["resource"], target.get("subresource"))))
            for target in targets
        )

    def _start(self, program: str, *arguments: str) -> None:
        with (self.folder / f"{program}.log").open("a") as log:
            self._running[program] = subprocess.Popen(
                [tools.servers() / "bin" / program, *arguments],
                cwd=self.folder,
                env=os.environ | tools.GO_SETTINGS,
                stdout=log,
                stderr=log,
            )

    def _is_ready(self) -> bool:
        for program, process in self._running.items():
            if process.poll() is not None:
                log_tail = (self.folder / f"{program}.log").read_text()[-2000:]
                raise SetupError(f"The simulation's {program} ended:\n{log_tail}")
        connection = http.client.HTTPSConnection("127.0.0.1", API_PORT, context=self.trust)
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == http.client.OK
        except OSError:
            return False
        finally:
            connection.close()
