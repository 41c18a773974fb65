# The default image of a group's pods: Ray, torch and numpy. An init container adds our runtime,
# so a new operator needs no new worker image.
#
#   docker build --target cuda -t IMAGE worker_image
#   docker build --target cpu -t IMAGE worker_image

# Any Debian or Ubuntu image with Python 3.11 or later, its venv module and its C headers.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS ray
ARG NUMPY_VERSION=2.4.6
ARG RAY_VERSION=2.61.0
ARG UV_VERSION=0.13.15
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    VIRTUAL_ENV=/opt/venv \
    RAY_USAGE_STATS_ENABLED=0
RUN python3 -m venv /opt/venv \
 && pip install --no-cache-dir "uv==${UV_VERSION}" \
 && uv pip install --no-cache --compile-bytecode "numpy==${NUMPY_VERSION}" "ray[default]==${RAY_VERSION}"
# Without that file a Ray head asks the cloud's metadata addresses, even with usage statistics off.
RUN useradd --uid 1000 --user-group --create-home ray \
 && echo '{}' > /home/ray/ray_bootstrap_config.yaml
WORKDIR /home/ray
USER 1000:1000
CMD ["bash"]

FROM ray AS cpu
ARG TORCH_VERSION=2.16.0
USER root
RUN uv pip install --no-cache --compile-bytecode --torch-backend=cpu "torch==${TORCH_VERSION}"
USER 1000:1000

# The default build of torch brings CUDA and NCCL as wheels. The node brings the driver.
FROM ray AS cuda
ARG TORCH_VERSION=2.16.0
# The first CUDA of the major version that this torch is built for. 13.0 means driver 580.
ARG CUDA_VERSION=13.0
USER root
# NCCL loads the verbs libraries at run time, and without them uses sockets in silence.
# torch.compile builds C for Triton's kernels, and C++ for the CPU's.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 \
 && rm -rf /var/lib/apt/lists/*
RUN uv pip install --no-cache --compile-bytecode "torch==${TORCH_VERSION}"
USER 1000:1000
# NVIDIA_VISIBLE_DEVICES stays unset: with `all`, a head that asked for no GPU would see every one.
# With NVIDIA_REQUIRE_CUDA, NVIDIA's runtime refuses an older driver by name.
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=${CUDA_VERSION}" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=${PATH}:/usr/local/nvidia/bin
