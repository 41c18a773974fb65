"""The groups that the gate starts. The release must accept each of these specs."""

from hack.groups import Json, on_each_node

#: Two nodes give `check` a pair to measure, and two roles give the group a link.
WARM: Json = {
    "workers": [on_each_node({"role": "trainer", "replicas": 2}), {"role": "rollout"}],
    "links": [
        {"name": "weights", "members": [{"role": "trainer", "ranks": [0]}, {"role": "rollout"}]}
    ],
    "recovery": {"standby": False},
}

_NOWHERE = {"no-such": "node"}
_ENV = [{"name": "PLAIN", "value": "1"}]
_RESOURCES = {"requests": {"cpu": "100m"}, "limits": {"memory": "1Gi"}}
_TEMPLATE = {
    "metadata": {"labels": {"team": "vision"}},
    "spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]},
}

#: Sets nearly every field, and costs nothing because no node takes its pods.
UNSCHEDULABLE: Json = {
    "backend": "nccl",
    "image": "images.invalid/trainer:1",
    "env": _ENV,
    "workers": [
        {
            "role": "trainer",
            "replicas": 2,
            "ranksPerPod": 2,
            "gpu": {"count": 4, "product": "NVIDIA-H100-80GB-HBM3"},
            "nodeSelector": _NOWHERE,
            "tolerations": [{"key": "dedicated", "operator": "Exists"}],
            "resources": _RESOURCES,
            "actor": "trainers:Trainer",
            "env": _ENV,
            "defaultProcessGroup": False,
            "template": _TEMPLATE,
        },
        {"role": "rollout", "gpu": {}, "nodeSelector": _NOWHERE},
    ],
    "head": {
        "resources": _RESOURCES,
        "nodeSelector": _NOWHERE,
        "template": _TEMPLATE,
        "dashboard": True,
    },
    "links": [WARM["links"][0] | {"backend": "gloo"}],
    "topologyKeys": ["topology.kubernetes.io/zone"],
    "verification": {"minBusBandwidth": "100G"},
    "recovery": {"maxRestarts": 5, "hangTimeoutSeconds": 60, "healthyAfterSeconds": 120},
    "timeouts": {"rendezvousSeconds": 300},
    "idleSuspendSeconds": 3600,
}


def job(*command: str) -> Json:
    return {"workers": [{"command": list(command)}], "recovery": {"maxRestarts": 0}}
