"""Build the test images with Docker, for kind and for a cluster that somebody names."""

from dataclasses import astuple

from hack import paths
from hack.cluster.images import Images
from hack.commands import run


def build(images: Images) -> None:
    def docker_build(*arguments: str) -> None:
        run("docker", "build", *arguments, cwd=paths.ROOT)

    docker_build("-t", images.operator, "-t", images.without_ray, "-f", "operator/Dockerfile", ".")
    docker_build("-t", images.without_torch, "--target=ray", "worker_image")
    docker_build("-t", images.worker, "-t", images.worker_retagged, "--target=cpu", "worker_image")


def push(images: Images) -> None:
    build(images)
    for name in astuple(images):
        run("docker", "push", name)
