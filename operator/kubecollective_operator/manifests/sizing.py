"""The requests and limits of the containers that we add, within what the namespace allows.

A container gets a limit only where one is expected of it, because a limit can only slow or kill it.
"""

from __future__ import annotations

import math
from decimal import Decimal

from kubecollective.api import GroupSpec
from kubecollective_operator.manifests.merge import merge
from kubecollective_operator.model.namespace import NamespaceRules
from kubecollective_operator.model.observation import Json

#: Amounts here are whole numbers of these.
_UNITS = {"cpu": ("m", Decimal("0.001")), "memory": ("Mi", Decimal(2**20))}
_INJECT = {"cpu": 200, "memory": 128}
#: The least that the head's containers get as a limit, if they must have one.
_LIMITS = {"cpu": 1000, "memory": 2048}


def of_inject(rules: NamespaceRules) -> Json:
    """Equal requests and limits leave a Guaranteed pod Guaranteed."""
    amounts = {name: _text(name, _clamp(n, name, rules)) for name, n in _INJECT.items()}
    return {"requests": amounts, "limits": dict(amounts)}


def size_head(template: Json, spec: GroupSpec, rules: NamespaceRules) -> Json:
    """Fill in the requests and limits that the user has left out."""
    pod = template["spec"]
    if pod.get("resources"):  # The containers share what is set for the whole pod.
        return template
    ray, coordinator, *others = pod["containers"]
    ray_limits = ray.get("resources", {}).get("limits", {})
    pods, ranks = sum(role.pod_count for role in spec.workers), spec.world_size
    data_actor = 128 if spec.cpu_pods else 0  # Ray Data keeps one on the head.
    # docs/benchmarks.md has the cost of a pod's heartbeats, and of Ray's records of a rank.
    needs = (
        (ray, {"cpu": 100 + pods // 2, "memory": 384 + ranks // 8 + data_actor}),
        (coordinator, {"cpu": 100 + pods * 3 // 2, "memory": 192 + ranks // 5}),
    )
    sized = []
    for container, requests in needs:
        given = container.get("resources", {})
        for name, request in requests.items():
            if name in given.get("limits", {}):
                continue
            if (asked := given.get("requests", {}).get(name)) is None:
                resources = _resources(name, request, ray_limits.get(name), rules)
            elif _must_set_limit(name, rules):
                limit = _own_limit(name, math.ceil(_amount(name, asked)), 0)
                resources = {"limits": {name: _text(name, _clamp(limit, name, rules))}}
            else:
                continue
            container = merge(container, {"resources": resources})
        sized.append(container)
    return template | {"spec": pod | {"containers": [*sized, *others]}}


def with_more_memory(template: Json, extra_bytes: int, rules: NamespaceRules) -> Json:
    """Add to what a pod's first container would otherwise request, and to any limit on it."""
    pod, extra = template["spec"], math.ceil(extra_bytes / _UNITS["memory"][1])
    first, *others = pod["containers"]

    def memory(holder: Json, kind: str) -> int | None:
        value = holder.get("resources", {}).get(kind, {}).get("memory")
        return None if value is None else math.ceil(_amount("memory", value))

    def raised(holder: Json, **amounts: int | None) -> Json:
        given = {kind: amount for kind, amount in amounts.items() if amount is not None}
        sums = {kind: {"memory": _text("memory", n + extra)} for kind, n in given.items()}
        return merge(holder, {"resources": sums}) if sums else holder

    def default(kind: str) -> int | None:
        """A LimitRange with only a `max` has that as its default, and would refuse any more."""
        room = [max(most - extra, 1) for most in _bounds("max", "memory", rules)]
        return next((min([amount, *room]) for amount in _bounds(kind, "memory", rules)), None)

    request, limit = memory(first, "requests"), memory(first, "limits")
    if request is None:  # As the API server would fill it in.
        request = limit or default("defaultRequest") or 0
    limit = limit or default("default")
    pod = raised(pod, requests=memory(pod, "requests"), limits=memory(pod, "limits"))
    first = raised(first, requests=request, limits=limit)
    return template | {"spec": pod | {"containers": [first, *others]}}


def _resources(name: str, request: int, heads_limit: object, rules: NamespaceRules) -> Json:
    if defaults := _bounds("default", name, rules):
        limit = max(request, *defaults)
    elif heads_limit is not None or _must_set_limit(name, rules):
        limit = _own_limit(name, request, math.ceil(_amount(name, heads_limit or 0)))
    else:
        return {"requests": {name: _text(name, _clamp(request, name, rules))}}
    limit = _clamp(limit, name, rules)
    least = [math.ceil(limit / ratio) for ratio in _ratios(name, rules)]
    request = min(_clamp(max([request, *least]), name, rules), limit)
    return {"requests": {name: _text(name, request)}, "limits": {name: _text(name, limit)}}


def _own_limit(name: str, request: int, heads_limit: int) -> int:
    return max(2 * request, _LIMITS[name], heads_limit)


def _must_set_limit(name: str, rules: NamespaceRules) -> bool:
    demanded = f"limits.{name}" in rules.quota_keys or bool(_ratios(name, rules))
    return demanded and not _bounds("default", name, rules)


def _ratios(name: str, rules: NamespaceRules) -> list[Decimal]:
    values = (each.get("maxLimitRequestRatio", {}).get(name) for each in rules.container_ranges)
    return [_quantity(value) for value in values if value]


def _clamp(amount: int, name: str, rules: NamespaceRules) -> int:
    return min([max([amount, *_bounds("min", name, rules)]), *_bounds("max", name, rules)])


def _bounds(kind: str, name: str, rules: NamespaceRules) -> list[int]:
    """Return one field of each LimitRange, rounded toward what it allows."""
    rounded = math.floor if kind == "max" else math.ceil
    values = (each.get(kind, {}).get(name) for each in rules.container_ranges)
    return [rounded(_amount(name, value)) for value in values if value]


def _amount(name: str, quantity: object) -> Decimal:
    return _quantity(quantity) / _UNITS[name][1]


def _text(name: str, amount: int) -> str:
    return f"{amount}{_UNITS[name][0]}"


def _quantity(value: object) -> Decimal:
    # The package takes a second to import, and a local group has no use for it.
    from kubernetes.utils.quantity import parse_quantity

    return Decimal(parse_quantity(value))
