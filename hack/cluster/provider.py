"""Finds, starts and stops a cluster of each of the three kinds: local, kind and named."""

import shutil
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Protocol

from hack import paths, tools
from hack.cluster import buildah, chart, docker, kuberay, quick_images
from hack.cluster.choice import Choice
from hack.cluster.client import Cluster
from hack.cluster.images import LOCAL_IMAGES, Images
from hack.cluster.local import LocalCluster, prepare_host
from hack.errors import SetupError
from hack.once import digest


class Provider(Protocol):
    def find(self) -> Cluster | None:
        """The cluster, if it is up."""

    def start(self) -> Cluster:
        """Start whatever is not running, and give it images of the current source."""

    def stop(self) -> None: ...


def provider_for(choice: Choice) -> Provider:
    if choice.kind == "local":
        return Local(choice)
    return Kind(choice) if choice.kind == "kind" else Named(choice)


@dataclass(frozen=True)
class Local:
    choice: Choice

    def find(self) -> LocalCluster | None:
        cluster = LocalCluster.at(self.choice.folder)
        return cluster if cluster.is_up else None

    def start(self) -> Cluster:
        prepare_host()
        built = self.choice.built_images
        archives = buildah.archives() if built else quick_images.archives()
        if cluster := self.find():
            if self.choice.nodes not in (None, len(cluster.nodes)):
                raise SetupError(
                    f"The cluster is up with {len(cluster.nodes)} nodes. Stop it first."
                )
            cluster.load(archives)
            for node in cluster.nodes:
                cluster.power_on(node)
            return cluster
        cluster = LocalCluster.at(self.choice.folder)
        cluster.start(
            self.choice.node_count,
            {**archives, "kuberay": kuberay.image(self.choice.kuberay)},
            mounts={} if built else quick_images.mounts(),
        )
        return cluster

    def stop(self) -> None:
        LocalCluster.at(self.choice.folder).stop()


@dataclass(frozen=True)
class Kind:
    choice: Choice

    def find(self) -> Cluster | None:
        return self._cluster if self._cluster.kubeconfig.exists() else None

    def start(self) -> Cluster:
        kind = self._kind()
        docker.build(LOCAL_IMAGES)
        nodes = "- role: control-plane\n" + "- role: worker\n" * self.choice.node_count
        config = self.choice.folder / "kind.yaml"
        config.write_text(f"apiVersion: kind.x-k8s.io/v1alpha4\nkind: Cluster\nnodes:\n{nodes}")
        kind.create(config)
        for name in astuple(LOCAL_IMAGES):
            kind.load_docker_image(name)
        return self._cluster

    def stop(self) -> None:
        if self.find():
            self._kind().delete()
            self._cluster.kubeconfig.unlink(missing_ok=True)

    @property
    def _cluster(self) -> Cluster:
        return Cluster(self.choice.folder / "kubeconfig", LOCAL_IMAGES)

    def _kind(self) -> Any:
        from pytest_kind import KindCluster  # GPL, so it is loaded only for those who ask for kind

        kind = shutil.which("kind")
        if not kind or not shutil.which("docker"):
            raise SetupError("Install Docker and kind, then try again.")
        self.choice.folder.mkdir(exist_ok=True)
        # Without these two paths it would download old versions of its own.
        return KindCluster(
            f"kubecollective-{digest(str(paths.ROOT))}",
            kubeconfig=self._cluster.kubeconfig,
            kind_path=Path(kind),
            kubectl_path=tools.clients() / "kubectl",
        )


@dataclass(frozen=True)
class Named:
    """An existing cluster, named by its kubeconfig. What we install there stays there."""

    choice: Choice

    def find(self) -> Cluster | None:
        cluster = self.start()
        return cluster if chart.is_deployed(cluster) else None

    def start(self) -> Cluster:
        kubeconfig = Path(self.choice.kubeconfig).resolve()
        if not kubeconfig.is_file():
            raise SetupError(
                f"KUBECOLLECTIVE_TEST_KUBECONFIG names {kubeconfig}, which is no file."
            )
        # Each push reuses the tags.
        return Cluster(kubeconfig, Images.under(self.choice.registry), pull_policy="Always")

    def stop(self) -> None:
        pass
