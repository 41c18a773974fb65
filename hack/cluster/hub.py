"""Starts the hub, the machine that runs the control plane, DNS and the relay."""

import http.client
import socket
import ssl

from hack.cluster import relay
from hack.cluster.layout import API_PORT, HUB_ADDRESS, SERVICE_NETWORK, StateFolder
from hack.cluster.network import wait_until_connected
from hack.cluster.services import Services
from hack.waiting import wait_for

_ETCD = "http://127.0.0.1:2379"


def start(state: StateFolder, services: Services, listener: socket.socket) -> None:
    wait_until_connected()
    services.start(
        "etcd",
        "--data-dir=/run/etcd",
        f"--listen-client-urls={_ETCD}",
        f"--advertise-client-urls={_ETCD}",
        "--heartbeat-interval=20",  # a single member still waits for an election at its start
        "--election-timeout=100",
        "--logger=zap",
    )
    services.start(
        "kube-apiserver",
        f"--etcd-servers={_ETCD}",
        f"--bind-address={HUB_ADDRESS}",
        f"--advertise-address={HUB_ADDRESS}",
        f"--secure-port={API_PORT}",
        f"--service-cluster-ip-range={SERVICE_NETWORK}",
        "--authorization-mode=Node,RBAC",
        # The second is off by default, but OpenShift has it on, and our RBAC must pass it.
        "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
        "--token-auth-file=tokens.csv",
        "--client-ca-file=ca.crt",
        "--tls-cert-file=api.crt",
        "--tls-private-key-file=api.key",
        "--kubelet-client-certificate=api.crt",
        "--kubelet-client-key=api.key",
        "--kubelet-preferred-address-types=InternalIP",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        "--service-account-key-file=signer.key",
        "--service-account-signing-key-file=signer.key",
    )
    wait_for(lambda: _api_is_ready(state, services), "the API server", timeout=180)
    alone = ("--kubeconfig=admin.kubeconfig", "--leader-elect=false", "--secure-port=0")
    services.start(
        "kube-controller-manager",
        *alone,
        "--root-ca-file=ca.crt",
        "--service-account-private-key-file=signer.key",
        "--flex-volume-plugin-dir=/run/volume-plugins",  # the default is in the host's /usr
    )
    services.start("kube-scheduler", *alone)
    services.start("coredns", "-conf=Corefile")
    relay.start(listener, (HUB_ADDRESS, API_PORT))
    state.api_ready.touch()


def _api_is_ready(state: StateFolder, services: Services) -> bool:
    services.check()
    trust = ssl.create_default_context(cafile=state.config / "ca.crt")
    connection = http.client.HTTPSConnection(HUB_ADDRESS, API_PORT, timeout=5, context=trust)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == http.client.OK
    except OSError:
        return False
    finally:
        connection.close()
