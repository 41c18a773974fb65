"""The validation rules of a spec, other than the minimum and maximum of a single value.

Each rule is written twice, side by side: in CEL for the API server, and in Python for a caller that
has no API server. tests/apiserver checks that the two agree. Reading a stored object runs no rule,
so a rule added later never makes an existing group unreadable.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kubecollective.api.cpu_pods import CPU_GROUP
from kubecollective.api.fields import MAX_RANKS, QUANTITY
from kubecollective.api.group import GROUP_LABEL, ROLE_LABEL
from kubecollective.api.roles import Role
from kubecollective.api.spec import GroupSpec, LinkMember
from kubecollective_worker.contracts import packages


@dataclass(frozen=True)
class Rule:
    """One validation rule. `cel` and `holds` are both true for a valid value at `path`."""

    path: str
    """Where it applies, under `spec`. The step `*` is every item of a list or value of a map."""
    message: str
    cel: str
    holds: Callable[[Any], object]
    field: str = ""
    """The child of `path` that the error names, if not `path` itself."""


# These patterns mean the same in RE2, which CEL uses, and in Python.
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DOMAIN = f"{_DNS_LABEL}([.]{_DNS_LABEL})*"
_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = f"({DOMAIN}/)?{_NAME}"
_LONG_PREFIX = "[^/]{254,}/.*"
_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_DOTTED = f"{_IDENTIFIER}([.]{_IDENTIFIER})*"

_NAME_HELP = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"
_KEY_HELP = f"an optional lower-case domain and '/', then {_NAME_HELP}"

# The operator and KubeRay select their pods by these labels.
_OWNED_LABELS = [
    GROUP_LABEL,
    ROLE_LABEL,
    "app.kubernetes.io/created-by",
    "ray.io/cluster",
    "ray.io/group",
    "ray.io/identifier",
    "ray.io/node-type",
]


def _matches(path: str, pattern: str, message: str) -> Rule:
    return Rule(
        path, message, f"self.matches('^{pattern}$')", lambda text: re.fullmatch(pattern, text)
    )


def _cel_is_label_key(name: str) -> str:
    return f"{name}.matches('^{_LABEL_KEY}$') && !{name}.matches('^{_LONG_PREFIX}$')"


def _is_label_key(key: str) -> bool:
    return bool(re.fullmatch(_LABEL_KEY, key)) and not re.fullmatch(_LONG_PREFIX, key)


def _cel_ranks(role: str) -> str:
    return (
        f"(has({role}.ranksPerPod) ? {role}.ranksPerPod : has({role}.gpu) ? {role}.gpu.count : 1)"
    )


def _label_rules(path: str) -> list[Rule]:
    return [
        Rule(
            path,
            f"each key must be a label key: {_KEY_HELP}",
            f"self.all(key, {_cel_is_label_key('key')})",
            lambda labels: all(map(_is_label_key, labels)),
        ),
        _matches(f"{path}.*", f"({_NAME})?", f"must be a label value: {_NAME_HELP}"),
    ]


def _pod_rules(path: str, containers: list[str]) -> list[Rule]:
    """Return the rules for a role or the head, given the containers that the operator starts."""
    listed = " or ".join(containers)
    return [
        *_label_rules(f"{path}.nodeSelector"),
        *_label_rules(f"{path}.template.metadata.labels"),
        Rule(
            f"{path}.template.metadata.labels",
            f"remove the labels that the operator and KubeRay set: {', '.join(_OWNED_LABELS)}",
            f"!{_OWNED_LABELS}.exists(key, key in self)",
            lambda labels: not any(key in labels for key in _OWNED_LABELS),
        ),
        Rule(
            f"{path}.template.spec",
            "the operator decides what restarts: remove restartPolicy, and use spec.recovery",
            "!has(self.restartPolicy)",
            lambda pod: pod.get("restartPolicy") is None,
            field="restartPolicy",
        ),
        Rule(
            f"{path}.template.spec.containers.*",
            f"the operator starts the container named {listed}: remove its command and args, "
            "and give your program as the role's command",
            f"!(self.name in {containers}) || !(has(self.command) || has(self.args))",
            lambda c: (
                c.get("name") not in containers
                or (c.get("command") is None and c.get("args") is None)
            ),
        ),
        Rule(
            f"{path}.template.spec.containers.*",
            f"name this container {listed} to change the operator's, or give it an image to add "
            "a sidecar",
            f"self.name in {containers} || has(self.image)",
            lambda c: c.get("name") in containers or c.get("image") is not None,
        ),
    ]


def _member_rule(
    message: str, cel: str, holds: Callable[[str | None, LinkMember, Role], object]
) -> Rule:
    """Return a rule for each link member. In `cel`, `l` is the link, `m` the member, and `w` the
    member's role."""

    def all_hold(spec: GroupSpec) -> bool:
        return all(
            holds(link.backend, member, role)
            for link in spec.links
            for member in link.members
            for role in spec.workers
            if role.role == member.role
        )

    each = f"self.links.all(l, l.members.all(m, self.workers.all(w, w.role != m.role || {cel})))"
    return Rule("", message, f"!has(self.links) || {each}", all_hold, field="links")


_LINK_RULES = [
    Rule(
        "links",
        "two links have the same name: give each its own",
        "self.all(a, self.exists_one(b, a.name == b.name))",
        lambda links: len({link.name for link in links}) == len(links),
    ),
    _matches("links.*.name", _NAME, f"must be {_NAME_HELP}"),
    Rule(
        "links.*.members",
        "a role is a member twice: list all its ranks in one member",
        "self.all(a, self.exists_one(b, a.role == b.role))",
        lambda members: len({member.role for member in members}) == len(members),
    ),
    Rule(
        "links.*.members.*.ranks",
        "a rank is listed twice: list each once",
        "self.all(a, self.exists_one(b, a == b))",
        lambda ranks: len(set(ranks)) == len(ranks),
    ),
    Rule(
        "",
        "a member names a role that the group lacks: use a role from workers",
        "!has(self.links) || "
        "self.links.all(l, l.members.all(m, self.workers.exists(w, w.role == m.role)))",
        lambda spec: (
            {member.role for link in spec.links for member in link.members}
            <= {role.role for role in spec.workers}
        ),
        field="links",
    ),
    _member_rule(
        "only warm roles can be linked: remove the member, or its role's command",
        "!has(w.command)",
        lambda _, member, role: role.command is None,
    ),
    _member_rule(
        "a member lists a rank that its role lacks: ranks go from 0 to replicas * ranksPerPod - 1",
        f"!has(m.ranks) || size(m.ranks) == 0 || m.ranks.max() < w.replicas * {_cel_ranks('w')}",
        lambda _, member, role: max(member.ranks or [0]) < role.world_size,
    ),
    _member_rule(
        "a member lists a rank that its role lacks at minReplicas: list lower ones, or none",
        "!has(w.minReplicas) || !has(m.ranks) || size(m.ranks) == 0 || "
        f"m.ranks.max() < w.minReplicas * {_cel_ranks('w')}",
        lambda _, member, role: (
            not role.min_replicas or max(member.ranks or [0]) < role.min_replicas * role.ranks
        ),
    ),
    _member_rule(
        "an nccl link needs a GPU for each rank: set gpu.count in its roles, or use backend gloo",
        f"!has(l.backend) || l.backend != 'nccl' || has(w.gpu) && {_cel_ranks('w')} <= w.gpu.count",
        lambda backend, _, role: backend != "nccl" or role.ranks <= role.gpu_count,
    ),
]


def _cel_allows(role: str, replicas: str) -> str:
    extra = f"({replicas} - {role}.minReplicas)"
    fits = f"{extra} >= 0 && ({role}.replicaStep < 1 || {extra} % {role}.replicaStep == 0)"
    return f"!has({role}.minReplicas) || {fits}"


_SIZES = "must be minReplicas, or that plus a multiple of replicaStep"
_SIZE_RULES = [
    Rule(
        "workers.*",
        _SIZES,
        _cel_allows("self", "self.replicas"),
        lambda role: role.allows(role.replicas),
        field="replicas",
    ),
    Rule(
        "workers.*",
        "only an elastic role changes its size: set minReplicas, or remove replicaStep",
        "!has(self.replicaStep) || self.replicaStep == 1 || has(self.minReplicas)",
        lambda role: role.replica_step == 1 or role.min_replicas,
        field="replicaStep",
    ),
    Rule(
        "",
        "only a group of one role can be scaled: set replicas in workers",
        "!has(self.replicas) || size(self.workers) == 1",
        lambda spec: spec.replicas is None or len(spec.workers) == 1,
        field="replicas",
    ),
    Rule(
        "",
        _SIZES,
        f"!has(self.replicas) || self.workers.all(w, {_cel_allows('w', 'self.replicas')})",
        lambda spec: spec.replicas is None or all(r.allows(spec.replicas) for r in spec.workers),
        field="replicas",
    ),
    Rule(
        "",
        f"a group holds at most {MAX_RANKS} ranks: lower replicas",
        "!has(self.replicas) || "
        f"self.workers.all(w, self.replicas * {_cel_ranks('w')} <= {MAX_RANKS})",
        lambda spec: all((spec.replicas or 0) * r.ranks <= MAX_RANKS for r in spec.workers),
        field="replicas",
    ),
    Rule(
        "",
        "only a spare can replace a straggler: set spares in a role, or use Report",
        "!has(self.recovery.onStraggler) || self.recovery.onStraggler != 'Replace' || "
        "self.workers.exists(w, w.spares > 0)",
        lambda spec: spec.recovery.on_straggler != "Replace" or any(r.spares for r in spec.workers),
        field="recovery.onStraggler",
    ),
]

RULES: list[Rule] = [
    *_LINK_RULES,
    *_SIZE_RULES,
    Rule(
        "recovery.snapshots.memory",
        "must be more than 0 bytes, as a number with an optional suffix, such as 64Gi",
        f"type(self) == int ? self > 0 : self.matches('^{QUANTITY}$') && self.matches('[1-9]')",
        lambda value: re.fullmatch(QUANTITY, str(value)) and re.search("[1-9]", str(value)),
    ),
    Rule(
        "verification.minBusBandwidth",
        "must be bytes per second, as a number with an optional suffix, such as 100G or 512Mi",
        f"type(self) == int ? self >= 0 : self.matches('^{QUANTITY}$')",
        lambda value: re.fullmatch(QUANTITY, str(value)),
    ),
    Rule(
        "",
        "a job is never idle: remove idleSuspendSeconds, or every command",
        "!has(self.idleSuspendSeconds) || self.workers.all(w, !has(w.command))",
        lambda spec: spec.idle_suspend_seconds is None or not spec.is_job,
        field="idleSuspendSeconds",
    ),
    Rule(
        "",
        "only a job has a deadline: remove runSeconds, or use idleSuspendSeconds",
        "!has(self.timeouts.runSeconds) || self.workers.exists(w, has(w.command))",
        lambda spec: spec.timeouts.run_seconds is None or spec.is_job,
        field="timeouts.runSeconds",
    ),
    Rule(
        "",
        "this is for jobs: for a warm group, use healthyAfterSeconds",
        "!has(self.recovery.resetRestartsAfterSeconds) || self.workers.exists(w, has(w.command))",
        lambda spec: spec.recovery.reset_restarts_after_seconds is None or spec.is_job,
        field="recovery.resetRestartsAfterSeconds",
    ),
    Rule(
        "",
        "backend nccl needs GPUs in every role: set gpu.count, or use backend gloo",
        "!has(self.backend) || self.backend != 'nccl' || self.workers.all(w, has(w.gpu))",
        lambda spec: spec.backend != "nccl" or all(role.gpu for role in spec.workers),
        field="backend",
    ),
    Rule(
        "",
        "nccl needs a GPU for each rank: lower ranksPerPod to gpu.count, raise gpu.count, "
        "or use backend gloo",
        "(has(self.backend) && self.backend != 'nccl') || "
        f"self.workers.all(w, !has(w.gpu) || {_cel_ranks('w')} <= w.gpu.count)",
        lambda spec: all(
            role.ranks <= role.gpu_count
            for role in spec.workers
            if role.gpu and spec.backend_of(role) == "nccl"
        ),
        field="workers",
    ),
    _matches("packages.*", packages.REQUIREMENT, packages.REQUIREMENT_HELP),
    Rule(
        "packages.*",
        packages.CREDENTIALS_HELP,
        f"!self.matches('{packages.CREDENTIALS}')",
        lambda text: not re.search(packages.CREDENTIALS, text),
    ),
    _matches(
        "image",
        "[!-~]+",
        "must be an image reference without spaces, or be left out for the default image",
    ),
    Rule(
        "workers",
        f"a group holds at most {MAX_RANKS} ranks over all roles: lower replicas or ranksPerPod",
        f"self.map(w, w.replicas * {_cel_ranks('w')}).sum() <= {MAX_RANKS}",
        lambda roles: sum(role.world_size for role in roles) <= MAX_RANKS,
    ),
    Rule(
        "workers",
        "two entries have the same role (the default is worker): give each its own",
        "self.all(a, self.exists_one(b, a.role == b.role))",
        lambda roles: len({role.role for role in roles}) == len(roles),
    ),
    # KubeRay puts the name, with a suffix, into pod names and label values.
    _matches(
        "workers.*.role",
        "[a-z]([-a-z0-9]{0,48}[a-z0-9])?",
        "must be at most 50 lower-case letters, digits or '-', start with a letter, "
        "and not end with '-'",
    ),
    Rule(
        "workers.*.role",
        "head and headgroup name the head pod: choose another role",
        "!(self in ['head', 'headgroup'])",
        lambda name: name not in ("head", "headgroup"),
    ),
    Rule(
        "workers.*",
        "a pod's GPUs are shared out evenly: make gpu.count a multiple of ranksPerPod",
        "!has(self.gpu) || !has(self.ranksPerPod) || self.ranksPerPod < 1 || "
        "self.gpu.count <= self.ranksPerPod || self.gpu.count % self.ranksPerPod == 0",
        lambda role: role.gpu_count <= role.ranks or role.gpu_count % role.ranks == 0,
        field="ranksPerPod",
    ),
    _matches(
        "workers.*.gpu.product",
        _NAME,
        "must be the value of the nodes' nvidia.com/gpu.product label, such as "
        f"NVIDIA-H100-80GB-HBM3: {_NAME_HELP}",
    ),
    _matches(
        "workers.*.gpu.resourceName",
        f"{DOMAIN}/{_NAME}",
        "must be an extended resource with its domain, such as nvidia.com/gpu",
    ),
    _matches("workers.*.gpu.claimTemplate", DOMAIN, "must be the name of a ResourceClaimTemplate"),
    *(
        Rule(
            f"workers.*.resources.{kind}",
            "ranks are bound only to GPUs asked for with gpu.count: move nvidia.com/gpu there",
            "!('nvidia.com/gpu' in self)",
            lambda amounts: "nvidia.com/gpu" not in amounts,
        )
        for kind in ("limits", "requests")
    ),
    Rule(
        "workers.*",
        "a role runs a command or keeps an actor, not both: remove one",
        "!(has(self.command) && has(self.actor))",
        lambda role: role.command is None or role.actor is None,
        field="actor",
    ),
    Rule(
        "workers.*.command",
        "must start with a program, as in [python, train.py], or be left out for a warm group",
        "size(self) > 0 && self[0] != ''",
        lambda command: command and command[0],
    ),
    _matches(
        "workers.*.actor", f"{_DOTTED}:{_DOTTED}", "must name a class as package.module:Class"
    ),
    *_pod_rules("workers.*", ["worker"]),
    *_pod_rules("cpuPods", ["worker"]),
    Rule(
        "",
        f"{CPU_GROUP} names the CPU pods: choose another role",
        f"!has(self.cpuPods) || self.workers.all(w, w.role != '{CPU_GROUP}')",
        lambda spec: not spec.cpu_pods or all(role.role != CPU_GROUP for role in spec.workers),
        field="workers",
    ),
    Rule(
        "cpuPods.resources.limits",
        "CPU pods get no GPU: remove nvidia.com/gpu, or use a role",
        "!('nvidia.com/gpu' in self)",
        lambda amounts: "nvidia.com/gpu" not in amounts,
    ),
    _matches("code.secrets.*", DOMAIN, "must be the name of a Secret"),
    *_pod_rules("head", ["ray-head", "coordinator"]),
    Rule(
        "head.template.spec.shareProcessNamespace",
        "the coordinator must see the Ray head's processes: remove shareProcessNamespace",
        "self",
        bool,
    ),
    Rule(
        "topologyKeys.*",
        f"must be a label key: {_KEY_HELP}",
        _cel_is_label_key("self"),
        _is_label_key,
    ),
]
