# The operator, and the runtime that it copies into each group's pods. No Ray and no torch.
#
#   docker build -f operator/Dockerfile -t IMAGE .

# Any image with Python 3.11 or later, and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
COPY operator/requirements.lock /tmp/
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --require-hashes -r /tmp/requirements.lock
COPY . /source
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps /source

FROM ${BASE}
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTHONUNBUFFERED=1
RUN useradd --uid 1000 --user-group --create-home kubecollective
USER 1000:1000
CMD ["python", "-m", "kubecollective_operator"]
