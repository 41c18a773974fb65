"""How this operator was installed. The chart passes it in the environment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    #: The operator's own namespace, which holds its key.
    namespace: str
    #: The image from which the runtime is copied into each pod.
    runtime_image: str
    worker_image: str
    gpu_worker_image: str
    runtime_pull_policy: str = "IfNotPresent"
    #: Empty for all namespaces.
    watch_namespace: str = ""
    log_level: str = "INFO"

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Settings:
        names = {field: f"KUBECOLLECTIVE_{field.upper()}" for field in cls.__dataclass_fields__}
        given = {field: environment[name] for field, name in names.items() if environment.get(name)}
        for field, name in names.items():
            if field not in given and not hasattr(cls, field):
                raise SystemExit(f"{name} is not set. The Helm chart sets it.")
        return cls(**given)
