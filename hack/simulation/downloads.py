"""Downloads other projects' programs and CRDs, against which our rules and examples are checked."""

from pathlib import Path

from hack import golang, tools
from hack.cluster import kuberay

_BASES = "config/crd/bases"


def promtool() -> Path:
    """Debian 12 has it in the server's package, and later releases in one of its own."""
    beside_server = tools.unpacked("prometheus").with_name("promtool")
    return beside_server if beside_server.exists() else tools.unpacked("promtool")


def ray_cluster_crd() -> Path:
    module = "github.com/ray-project/kuberay/ray-operator"
    config = golang.manifests("kuberay", module, kuberay.VERSION, "config")
    return config / "crd" / "bases" / "ray.io_rayclusters.yaml"


def integration_crds() -> list[Path]:
    source = golang.manifests("flux-source", "github.com/fluxcd/source-controller", "1.7.0", _BASES)
    helm = golang.manifests("flux-helm", "github.com/fluxcd/helm-controller", "1.4.0", _BASES)
    argo = golang.manifests("argo-cd", "github.com/argoproj/argo-cd/v3", "3.1.0", "manifests/crds")
    prometheus = golang.manifests(
        "prometheus-operator",
        "github.com/prometheus-operator/prometheus-operator",
        "0.85.0",
        "example/prometheus-operator-crd",
    )
    return [
        source / "source.toolkit.fluxcd.io_gitrepositories.yaml",
        helm / "helm.toolkit.fluxcd.io_helmreleases.yaml",
        argo / "application-crd.yaml",
        prometheus / "monitoring.coreos.com_servicemonitors.yaml",
        prometheus / "monitoring.coreos.com_prometheusrules.yaml",
    ]
