"""Pickles name our classes as release 0.1.0 does. tests/compatibility tries the release itself."""

import pickle
import pickletools
import pkgutil

import pytest

import kubecollective as kc
from kubecollective.client.packing import pack_builtin
from kubecollective_worker.contracts import websocket
from kubecollective_worker.contracts.builtin_calls import BuiltinCall, CommandFailed, File
from kubecollective_worker.contracts.ranks import Rendezvous
from kubecollective_worker.pickling import pickler, released_names
from kubecollective_worker.rank import builtin_calls


def strings_in(data):
    return {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}


@pytest.mark.parametrize(("released", "today"), released_names.MOVED.items())
def test_what_has_moved_is_written_and_read_under_its_released_path(released, today):
    value = pkgutil.resolve_name(today)
    assert strings_in(pickler.dumps(value)) == {"pkgutil", "resolve_name", released}
    assert pickler.loads(pickler.dumps(value)) is value
    as_released = pickle.GLOBAL + released.replace(":", "\n").encode() + b"\n" + pickle.STOP
    assert pickler.loads(as_released) is value


def test_instances_and_annotations_name_no_module_that_the_release_lacks():
    def function(ctx: kc.Context):
        return ctx.rank

    values = (Rendezvous("host", 1, 2, 3, 4, 5), File(0o644, b"text"))
    data = pickler.dumps((function, CommandFailed(3, False), values))
    ours = {text for text in strings_in(data) if text.startswith("kubecollective")}
    assert len(ours) == 4
    assert ours <= released_names.MOVED.keys()
    loaded, error, copies = pickler.loads(data)
    assert (loaded.__annotations__["ctx"], error.code, copies) == (kc.Context, 3, values)


@pytest.mark.parametrize(
    "name",
    sorted(set(BuiltinCall) - {BuiltinCall.DEBUG, BuiltinCall.REMOVE_ON_FORMED}),  # no function
)
def test_a_builtin_call_is_found_by_the_name_in_its_header(name):
    sent = websocket.encode_call(pack_builtin(name, "argument", timeout=None), held=())
    call = websocket.decode_call(websocket.decode(sent), held={})
    function, args, _ = pickler.loads(call.payload)
    assert (call.builtin, args) == (name.value, ("argument",))
    assert function in (builtin_calls.named(call.builtin), None)


def test_an_unknown_builtin_call_says_what_to_upgrade():
    with pytest.raises(LookupError, match=r"no built-in call 'from-the-future'\. Upgrade"):
        builtin_calls.named("from-the-future")
