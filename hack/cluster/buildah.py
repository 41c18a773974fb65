"""Build the real Dockerfiles without Docker, for `make test-images`.

No image registry is asked for anything: debootstrap makes the base image. The worker is the CUDA
build, which runs without a GPU too.
"""

import json
import os
import ssl
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from hack import paths, tools
from hack.cluster.images import LOCAL_IMAGES
from hack.commands import run
from hack.once import cached, digest

_BASE = "localhost/base"
_BASE_PACKAGES = "ca-certificates,python3,python3-dev,python3-venv"
_TRUST = "/etc/ssl/certs/ca-certificates.crt"
_PRIVATE_MOUNTS = ("unshare", "--mount", "--propagation=private")
_WORKER = paths.ROOT / "worker_image"


def archives() -> dict[str, Path]:
    """Image archives: the operator's built each time, the worker's if its Dockerfile changed."""
    tools.require(buildah="buildah", debootstrap="debootstrap")
    base = (
        cached(f"debian-base-{digest(_BASE_PACKAGES)}", "Making a base image", _make_base) / "root"
    )
    names = LOCAL_IMAGES

    def build_workers(folder: Path) -> None:
        with _builder(base) as builder:
            context = ("--layers", _WORKER)  # so that the two share Ray's layer
            builder.build(folder / "ray.tar", [names.without_torch], "--target=ray", *context)
            tags = [names.worker, names.worker_retagged]
            builder.build(folder / "cuda.tar", tags, "--target=cuda", *context)

    recipe = digest((_WORKER / "Dockerfile").read_bytes(), repr(names))
    workers = cached(f"worker-image-{recipe}", "Building the worker image", build_workers)
    operator = paths.LOCAL / "operator-image.tar"
    operator.unlink(missing_ok=True)
    with _builder(base) as builder:
        dockerfile = f"--file={paths.ROOT / 'operator' / 'Dockerfile'}"
        builder.build(operator, [names.operator, names.without_ray], dockerfile, paths.ROOT)
    return {"operator": operator, "ray": workers / "ray.tar", "worker": workers / "cuda.tar"}


@dataclass(frozen=True)
class _Builder:
    storage: Path

    def run(self, *arguments: str | Path) -> str:
        storage = (f"--root={self.storage / 'root'}", f"--runroot={self.storage / 'run'}")
        settings = self.storage / "containers.conf"  # or it would create the host's /etc/cni
        settings.write_text(f"network.network_config_dir = {json.dumps(str(self.storage))}\n")
        command = (*_PRIVATE_MOUNTS, "buildah", *storage, "--storage-driver=overlay", *arguments)
        return run(*command, env={**os.environ, "CONTAINERS_CONF": str(settings)})

    def build(self, archive: Path, tags: list[str], *arguments: str | Path) -> None:
        # pip and uv get the host's CA certificates, in case it is behind a proxy of its own.
        trust = ssl.get_default_verify_paths().cafile or _TRUST
        self.run(
            *("build", "--isolation=chroot", "--pull-never", f"--tag={tags[0]}"),
            *(f"--build-arg=BASE={_BASE}", f"--volume={trust}:{_TRUST}:ro", *arguments),
        )
        self.run("push", tags[0], f"docker-archive:{archive}")
        _set_tags(archive, tags)


@contextmanager
def _builder(base: Path) -> Iterator[_Builder]:
    with tempfile.TemporaryDirectory(prefix="buildah-", dir=paths.cache()) as storage:
        builder = _Builder(Path(storage))
        container = builder.run("from", "scratch").strip()
        builder.run("add", container, base, "/")
        builder.run(
            "config", f"--env=PIP_CERT={_TRUST}", f"--env=SSL_CERT_FILE={_TRUST}", container
        )
        builder.run("commit", "--rm", container, _BASE)
        yield builder


def _make_base(folder: Path) -> None:
    packages = f"--include={_BASE_PACKAGES}"
    run(*_PRIVATE_MOUNTS, "debootstrap", "--variant=minbase", packages, "bookworm", folder / "root")
    for download in (folder / "root/var/cache/apt/archives").glob("*.deb"):
        download.unlink()


def _set_tags(archive: Path, tags: list[str]) -> None:
    """buildah writes at most one tag. In a tar file, the later of two entries wins."""
    with tarfile.open(archive) as tar:
        written = tar.extractfile("manifest.json")
        assert written is not None
        manifest = json.dumps([{**json.load(written)[0], "RepoTags": tags}]).encode()
    with tarfile.open(archive, "a") as tar:
        entry = tarfile.TarInfo("manifest.json")
        entry.size = len(manifest)
        tar.addfile(entry, BytesIO(manifest))
