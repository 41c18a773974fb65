"""Valid and invalid specs. The models and the API server must agree on each."""


def role(**fields):
    return {"workers": [fields]}


def group(**fields):
    return {"workers": [{}], **fields}


def pod(**fields):
    return {"spec": fields}


def linked(*members, second=None, **fields):
    link = {"name": "weights", "members": [{"role": "a"}, *members], **fields}
    return {"workers": [{"role": "a"}, {"role": "b", **(second or {})}], "links": [link]}


EVERY_FIELD = {
    "backend": "nccl",
    "image": "registry.example:5000/team/sft:1",
    "imagePullSecrets": [{"name": "registry"}],
    "envFrom": [{"secretRef": {"name": "tokens"}}],
    "packages": [
        "einops==0.8.1",
        "ray[data] >=2, <3; python_version > '3.9'",
        "own @ git+ssh://git@git.example/team/own@main",
    ],
    "env": [
        {"name": "GREETING", "value": "$(it's) «text»; `still`"},
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "hub"}}},
    ],
    "workers": [
        {
            "role": "trainer",
            "replicas": 4,
            "minReplicas": 2,
            "replicaStep": 2,
            "spares": 1,
            "ranksPerPod": 4,
            "gpu": {"count": 8, "product": "NVIDIA-H100-80GB-HBM3", "resourceName": "a.example/g"},
            "nodeSelector": {"pool.example/name": "big", "spot": ""},
            "tolerations": [{"key": "reserved", "operator": "Exists"}],
            "resources": {"requests": {"cpu": "0.5", "memory": "1.5Gi"}, "limits": {"cpu": 8}},
            "command": ["python", "train.py", "", "--name=a b"],
            "defaultProcessGroup": True,
            "preload": True,
            "template": {
                "metadata": {"labels": {"team": "a"}, "annotations": {"note": "any text"}},
                "spec": {
                    "containers": [
                        {"name": "worker", "volumeMounts": [{"name": "d", "mountPath": "/d"}]},
                        {"name": "sidecar", "image": "proxy", "args": ["--quiet"]},
                    ],
                    "volumes": [
                        {
                            "name": "d",
                            "ephemeral": {
                                "volumeClaimTemplate": {
                                    "metadata": {"labels": {"kind": "scratch"}},
                                    "spec": {"resources": {"requests": {"storage": "1Ti"}}},
                                }
                            },
                        }
                    ],
                },
            },
        },
        {
            "role": "rollout",
            "gpu": {"claimTemplate": "h100.x1"},
            "envFrom": [{"prefix": "A_", "configMapRef": {"name": "a", "optional": True}}],
            "actor": "package.module:Outer.Inner",
        },
    ],
    "head": {
        "resources": {"limits": {"memory": "4Gi"}},
        "nodeSelector": {"pool": "system"},
        "template": pod(containers=[{"name": "coordinator"}], priorityClassName="high"),
        "dashboard": True,
    },
    "code": {"secrets": ["demo-code-0", "demo-code-1"]},
    "cpuPods": {
        "replicas": 0,
        "resources": {"limits": {"cpu": 16}},
        "nodeSelector": {"pool": "cpu"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
        "template": pod(containers=[{"name": "worker"}], priorityClassName="low"),
    },
    "topologyKeys": ["topology.kubernetes.io/zone", "rack"],
    "recovery": {
        "maxRestarts": 0,
        "failOnExitCodes": [2, 255],
        "hangTimeoutSeconds": 1,
        "standby": False,
        "healthyAfterSeconds": 1,
        "shrinkAfterSeconds": 0,
        "leaseSeconds": 5,
        "snapshots": {"memory": "64Gi", "copies": 3},
        "avoidNodeAfterFailures": 2,
        "onStraggler": "Replace",
    },
    "timeouts": {
        "provisioningSeconds": 1,
        "rendezvousSeconds": 1,
        "teardownSeconds": 1,
        "stopSeconds": 1,
    },
    "releaseAfterFinishedSeconds": 60,
    "suspend": True,
    "verification": {"minBusBandwidth": "100G"},
}

ACCEPTED = {
    "elastic at its minimum": role(replicas=3, minReplicas=3, replicaStep=5),
    "as kubectl scale leaves it": role(replicas=2, minReplicas=2, replicaStep=2) | {"replicas": 6},
    "a link to an elastic role": linked(
        {"role": "b", "ranks": [1]}, second={"replicas": 4, "minReplicas": 2}
    ),
    "an empty role": role(),
    "one CPU pod": group(cpuPods={}),
    "the CPU pods' name, without them": role(role="cpu-pods"),
    "every field": EVERY_FIELD,
    "every field of warm roles": {
        **linked(
            {"role": "b", "ranks": [3, 0]},
            second={"replicas": 4, "defaultProcessGroup": False, "env": [{"name": "A"}]},
            backend="ray",
        ),
        "suspend": True,
        "idleSuspendSeconds": 60,
        "verification": {"minBusBandwidth": "1.5Gi"},
    },
    "a job with a deadline, that earns its restarts back": role(command=["x"])
    | {"timeouts": {"runSeconds": 86400}, "recovery": {"resetRestartsAfterSeconds": 3600}},
    "a bandwidth as a plain number": group(verification={"minBusBandwidth": 10**11}),
    "nulls for left out": {"workers": [{"replicas": None, "gpu": None}], "head": None},
    "exactly 4096 ranks": role(replicas=512, gpu={"count": 8}),
    "16 roles": {"workers": [{"role": f"r{n}"} for n in range(16)]},
    "the longest role": role(role="r" * 50),
    "gloo ranks that share a GPU": {"backend": "gloo", **role(gpu={}, ranksPerPod=3)},
    "a CPU role beside a GPU role": {"workers": [{"role": "a", "gpu": {}}, {"ranksPerPod": 4}]},
    "ranks that share the GPUs of a template": role(
        ranksPerPod=3,
        template=pod(containers=[{"name": "worker", "resources": {"limits": {"amd.com/gpu": 4}}}]),
    ),
    "the longest label key": group(topologyKeys=["a" * 253 + "/" + "B" * 63]),
}

# Name: (spec, the field in the error, part of the message). Both validators give that message.
BROKEN_RULES = {
    "an option as a package": (group(packages=["-r/etc/passwd"]), "packages[0]", "no option"),
    "two lines as a package": (group(packages=["a==1\n--pre"]), "packages[0]", "no option"),
    "a package with a token": (
        group(packages=["a", "b @ HTTPS://token@host.example/b.whl"]),
        "packages[1]",
        "no credentials",
    ),
    "below minReplicas": (role(replicas=2, minReplicas=3), "workers[0].replicas", "minReplicas"),
    "between two sizes": (
        role(replicas=5, minReplicas=2, replicaStep=2),
        "workers[0].replicas",
        "multiple of replicaStep",
    ),
    "a step alone": (role(replicaStep=2), "workers[0].replicaStep", "set minReplicas"),
    "scaling two roles": (linked({"role": "b"}) | {"replicas": 2}, "replicas", "one role"),
    "scaled below minReplicas": (
        role(replicas=2, minReplicas=2) | {"replicas": 1},
        "replicas",
        "minReplicas",
    ),
    "scaled too far": (role(ranksPerPod=8) | {"replicas": 513}, "replicas", "at most 4096"),
    "no spare for a straggler": (
        group(recovery={"onStraggler": "Replace"}),
        "recovery.onStraggler",
        "set spares",
    ),
    "a link to a rank that shrinking removes": (
        linked({"role": "b", "ranks": [2]}, second={"replicas": 4, "minReplicas": 2}),
        "links",
        "at minReplicas",
    ),
    "a link to no role": (linked({"role": "c"}), "links", "use a role from workers"),
    "a link to a job": (linked({"role": "b"}, second={"command": ["x"]}), "links", "warm roles"),
    "a link to no rank": (linked({"role": "b", "ranks": [1]}), "links", "ranks go from 0"),
    "an nccl link on CPUs": (linked({"role": "b"}, backend="nccl"), "links", "set gpu.count"),
    "a role twice in a link": (linked({"role": "a"}), "links[0].members", "in one member"),
    "a rank twice in a link": (
        linked({"role": "b", "ranks": [0, 0]}),
        "links[0].members[1].ranks",
        "list each once",
    ),
    "a link's name with a space": (linked({"role": "b"}, name="a b"), "links[0].name", "letters"),
    "two links of one name": (
        linked({"role": "b"}) | {"links": linked({"role": "b"})["links"] * 2},
        "links",
        "give each its own",
    ),
    "a warm group with a deadline": (
        group(timeouts={"runSeconds": 1}),
        "timeouts.runSeconds",
        "remove",
    ),
    "a warm group that would earn restarts as a job does": (
        group(recovery={"resetRestartsAfterSeconds": 1}),
        "recovery.resetRestartsAfterSeconds",
        "use healthyAfterSeconds",
    ),
    "an idle job": (
        role(command=["x"]) | {"idleSuspendSeconds": 1},
        "idleSuspendSeconds",
        "remove",
    ),
    **{
        f"snapshot memory {value!r}": (
            group(recovery={"snapshots": {"memory": value}}),
            "recovery.snapshots.memory",
            "such as 64Gi",
        )
        for value in ("64GB", "64 Gi", "0.0Gi", "500m", "", 0, -1)
    },
    **{
        f"bandwidth {value!r}": (
            group(verification={"minBusBandwidth": value}),
            "verification.minBusBandwidth",
            "such as 100G",
        )
        for value in ["100 GB/s", "100Gb", "100m", "", -1]
    },
    "nccl without GPUs": (group(backend="nccl"), "backend", "set gpu.count"),
    "more nccl ranks than GPUs": (
        {"backend": "nccl", **role(gpu={"count": 2}, ranksPerPod=4)},
        "workers",
        "lower ranksPerPod",
    ),
    "the same with nccl by default": (role(gpu={}, ranksPerPod=2), "workers", "lower ranksPerPod"),
    "4097 ranks over two roles": (
        {"workers": [{"role": "a", "replicas": 512, "gpu": {"count": 8}}, {}]},
        "workers",
        "at most 4096 ranks",
    ),
    "two default roles": ({"workers": [{}, {"role": "worker"}]}, "workers", "give each its own"),
    "GPUs left over": (
        role(gpu={"count": 8}, ranksPerPod=3),
        "workers[0].ranksPerPod",
        "a multiple of",
    ),
    "command and actor": (role(command=["x"], actor="a:B"), "workers[0].actor", "remove one"),
    "a claim template with a space": (
        role(gpu={"claimTemplate": "h100 x8"}),
        "workers[0].gpu.claimTemplate",
        "the name of a ResourceClaimTemplate",
    ),
    "empty command": (role(command=[]), "workers[0].command", "start with a program"),
    "empty program": (role(command=["", "x"]), "workers[0].command", "start with a program"),
    **{
        f"actor {actor!r}": (role(actor=actor), "workers[0].actor", "package.module:Class")
        for actor in ["", "a.B", "a:", "a/b.py:C", "a..b:C", "a:B\n"]
    },
    **{
        f"role {name!r}": (role(role=name), "workers[0].role", "lower-case")
        for name in ["", "Trainer", "a_b", "a.b", "1a", "a-", "é", "r" * 51]
    },
    "KubeRay's name for the head": (role(role="headgroup"), "workers[0].role", "another role"),
    "the CPU pods' name": (role(role="cpu-pods") | {"cpuPods": {}}, "workers", "another role"),
    "a GPU in CPU pods": (
        group(cpuPods={"resources": {"limits": {"nvidia.com/gpu": 1}}}),
        "cpuPods.resources.limits",
        "use a role",
    ),
    "code in no Secret": (group(code={"secrets": ["../x"]}), "code.secrets[0]", "name of a Secret"),
    "empty image": (group(image=""), "image", "left out"),
    "image with a space": (group(image="sft:1 "), "image", "without spaces"),
    "product as nvidia-smi prints it": (
        role(gpu={"product": "NVIDIA H100"}),
        "workers[0].gpu.product",
        "nvidia.com/gpu.product label",
    ),
    "resource without a domain": (
        role(gpu={"resourceName": "memory"}),
        "workers[0].gpu.resourceName",
        "such as nvidia.com/gpu",
    ),
    **{
        f"GPUs in {kind}": (
            role(resources={kind: {"nvidia.com/gpu": 8}}),
            f"workers[0].resources.{kind}",
            "gpu.count",
        )
        for kind in ["limits", "requests"]
    },
    **{
        f"topology key {key[:12]!r}": (group(topologyKeys=[key]), "topologyKeys[0]", "label key")
        for key in ["", "a b", "a/b/c", "Upper.io/a", "a" * 64, "b" * 254 + "/a"]
    },
    "the head's own process namespace": (
        group(head={"template": pod(shareProcessNamespace=False)}),
        "head.template.spec.shareProcessNamespace",
        "remove",
    ),
    "the coordinator's args": (
        group(head={"template": pod(containers=[{"name": "coordinator", "args": []}])}),
        "head.template.spec.containers[0]",
        "remove its command and args",
    ),
}

for owner, container, spec_with in [
    ("workers[0]", "worker", role),
    ("head", "ray-head", lambda **fields: group(head=fields)),
    ("cpuPods", "worker", lambda **fields: group(cpuPods=fields)),
]:
    for name, (fields, field, hint) in {
        "selector key": ({"nodeSelector": {"a b": "c"}}, "nodeSelector", "label key"),
        "selector value": ({"nodeSelector": {"a": "b c"}}, "nodeSelector[a]", "label value"),
        "label key": (
            {"template": {"metadata": {"labels": {"-a": "b"}}}},
            "template.metadata.labels",
            "label key",
        ),
        "label value": (
            {"template": {"metadata": {"labels": {"a": "b/c"}}}},
            "template.metadata.labels[a]",
            "label value",
        ),
        "another group's label": (
            {"template": {"metadata": {"labels": {"kubecollective.io/group": "other"}}}},
            "template.metadata.labels",
            "remove the labels",
        ),
        "restartPolicy": (
            {"template": pod(restartPolicy="Always")},
            "template.spec.restartPolicy",
            "use spec.recovery",
        ),
        "container command": (
            {"template": pod(containers=[{"name": container, "command": ["python"]}])},
            "template.spec.containers[0]",
            "remove its command",
        ),
        "misspelt container": (
            {"template": pod(containers=[{"name": "main"}])},
            "template.spec.containers[0]",
            f"name this container {container}",
        ),
    }.items():
        BROKEN_RULES[f"{name} in {owner}"] = (spec_with(**fields), f"{owner}.{field}", hint)

# Name: (spec, the field in the error). The two validators word these errors differently.
MALFORMED = {
    "201 packages": (group(packages=["a"] * 201), "packages"),
    "no workers": ({}, "workers"),
    "empty workers": ({"workers": []}, "workers"),
    "17 roles": ({"workers": [{"role": f"r{n}"} for n in range(17)]}, "workers"),
    "code with no parts": (group(code={"secrets": []}), "code.secrets"),
    "fewer than no CPU pods": (group(cpuPods={"replicas": -1}), "cpuPods.replicas"),
    "too long a lease": (group(recovery={"leaseSeconds": 31}), "recovery.leaseSeconds"),
    "snapshots with no memory": (group(recovery={"snapshots": {}}), "recovery.snapshots.memory"),
    "no copy of a snapshot": (
        group(recovery={"snapshots": {"memory": 1, "copies": 0}}),
        "recovery.snapshots.copies",
    ),
    "negative spares": (role(spares=-1), "workers[0].spares"),
    "a step of 0": (role(minReplicas=1, replicaStep=0), "workers[0].replicaStep"),
    "scaled to 0": (group(replicas=0), "replicas"),
    "unknown onStraggler": (group(recovery={"onStraggler": "replace"}), "recovery.onStraggler"),
    "zero replicas": (role(replicas=0), "workers[0].replicas"),
    "zero ranks": (role(ranksPerPod=0, gpu={}), "workers[0].ranksPerPod"),
    "zero GPUs": (role(gpu={"count": 0}), "workers[0].gpu.count"),
    "replicas that overflow": (role(replicas=2**62, ranksPerPod=4), "workers[0].replicas"),
    "replicas as text": (role(replicas="2"), "workers[0].replicas"),
    "replicas as a boolean": (role(replicas=True), "workers[0].replicas"),
    "gpu as a number": (role(gpu=8), "workers[0].gpu"),
    "command as one string": (role(command="python train.py"), "workers[0].command"),
    "a number in the command": (role(command=["sleep", 1]), "workers[0].command[1]"),
    "unknown backend": (group(backend="mpi"), "backend"),
    "misspelt field": (role(replica=2), "workers[0].replica"),
    "misplaced field": (group(maxRestarts=1), "maxRestarts"),
    "negative budget": (group(recovery={"maxRestarts": -1}), "recovery.maxRestarts"),
    "failing on 0": (group(recovery={"failOnExitCodes": [0]}), "recovery.failOnExitCodes[0]"),
    "no time to stop": (group(timeouts={"stopSeconds": 0}), "timeouts.stopSeconds"),
    "zero timeout": (group(timeouts={"teardownSeconds": 0}), "timeouts.teardownSeconds"),
}
