"""Makes DDP and FSDP2 models ready for a new step, after an exception has cut one short.

Both remember how far their step has come, and that decides which collectives they begin next. So
all ranks must reset a model, or none. The gradients go too: each rank has a different part of them.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

#: This reads private fields of both, as they are from this version on.
SUPPORTED = torch.__version__ >= (2, 16)

#: Each DDP model, with what its reducer was built from: its parameters, their sparsity and names.
_replicated: weakref.WeakKeyDictionary[Any, tuple[Any, Any, Any]] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    """Take note of each DDP model that is built from now on. torch has a list only for FSDP2."""
    if not SUPPORTED:
        return
    build_reducer: Any = DistributedDataParallel._ddp_init_helper

    @functools.wraps(build_reducer)
    def build_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        build_reducer(self, *args, **kwargs)
        _replicated[self] = args[:3]

    DistributedDataParallel._ddp_init_helper = build_and_note


def mid_step(groups: Mapping[str, Any], error: BaseException) -> bool:
    """Whether `error` has left a model on these groups inside its forward or backward pass."""
    try:
        return any(_ddp_mid_step(model, error) for model in _ddp_models(groups)) or any(
            map(_fsdp_mid_step, _fsdp_roots(groups))
        )
    except AttributeError:  # A later torch's fields must not cost a rank that has only raised.
        return False


def reset(groups: Mapping[str, Any]) -> None:
    """Reset the models on these process groups. None of their collectives may be under way."""
    for model in _ddp_models(groups):
        model._update_process_group(model.process_group)  # This resets its reducer.
        if model.static_graph:  # It learns from its first step, and cannot forget half of one.
            _replace_reducer(model)
        model.require_forward_param_sync = True
        model.zero_grad()
    for root in _fsdp_roots(groups):
        for parameters in _parameter_groups(root):
            parameters._all_gather_result = None  # Waiting for one that has failed would raise.
        root._reset_iter_state()


def exist(groups: Mapping[str, Any]) -> bool:
    """Whether there is a model on these process groups."""
    return bool(_ddp_models(groups) or _fsdp_roots(groups))


def bucket_layout(group: Any) -> str:
    """A digest of where the DDP models on this group put each gradient for their all-reduces.

    DDP arranges that anew in its second step, and some ranks can finish doing so without the rest.
    They would then add one parameter's gradient to another's.
    """
    digest = hashlib.blake2b(digest_size=8)
    for model in _ddp_models({"": group}):
        numbers = {id(each): number for number, each in enumerate(_replicated[model][0])}
        for bucket in model.reducer._get_zeros_like_grad_buckets():
            digest.update(repr([numbers[id(each)] for each in bucket.parameters()]).encode())
    return digest.hexdigest()


def replace_reducers(group: Any) -> None:
    """Give the DDP models on this group the bucket layout with which they began."""
    for model in _ddp_models({"": group}):
        _replace_reducer(model)


def forget_meshes() -> None:
    """Empty DTensor's cache, which would give a new mesh's tensors an old mesh's groups.

    Meshes of one shape are equal to it. Call this on the thread that runs the user's code.
    """
    if "torch.distributed.tensor" in sys.modules:
        debug = importlib.import_module("torch.distributed.tensor.debug")
        if clear := getattr(debug, "_clear_sharding_prop_cache", None):
            clear()


def _ddp_models(groups: Mapping[str, Any]) -> list[Any]:
    return [model for model in list(_replicated) if model.process_group in groups.values()]


def _replace_reducer(model: Any) -> None:
    """The new one has the same parameters, even those that the failed call has left frozen."""
    parameters, sparse, names = _replicated[model]
    model._remove_autograd_hooks()
    frozen = [each.requires_grad_() for each in parameters if not each.requires_grad]
    try:
        model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    finally:
        for each in frozen:
            each.requires_grad_(False)
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    if model._require_manual_backward_finalization:
        model.require_manual_backward_finalization = True
    if any(hasattr(each, "_in_backward_optimizers") for each in parameters):
        model.reducer._set_optimizer_in_backward()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    if model.mixed_precision is not None:
        model.reducer._set_mixed_precision_param_dtype(model.mixed_precision.param_dtype)


def _ddp_mid_step(model: Any, error: BaseException) -> bool:
    """DDP notes neither a forward pass, nor a static graph's first backward pass, until it ends."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = frame.f_code.co_name
        if name == "forward" and frame.f_locals.get("self") is model:
            return True
        if name == "_engine_run_backward" and model.static_graph:
            return True
    try:
        model._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def _fsdp_mid_step(root: Any) -> bool:
    shared = root._state_ctx
    in_a_pass = any(state._training_state.name != "IDLE" for state in shared.all_states)
    return in_a_pass or shared.post_backward_final_callback_queued


def _fsdp_roots(groups: Mapping[str, Any]) -> list[Any]:
    """The state of each outermost FSDP2 module that has begun a forward pass."""
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    if fsdp is None or not SUPPORTED:
        return []
    modules = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    return [
        state
        for state in map(fsdp._get_module_fsdp_state, modules)
        if state and state._is_root
        if any(group in groups.values() for group in _process_groups(state))
    ]


def _parameter_groups(root: Any) -> Iterator[Any]:
    return (each for state in root._state_ctx.all_states for each in state._fsdp_param_groups)


def _process_groups(root: Any) -> Iterator[Any]:
    for parameters in _parameter_groups(root):
        for kind in ("shard_process_group", "replicate_process_group"):
            yield getattr(parameters.mesh_info, kind, None)
