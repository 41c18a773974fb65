"""Looking at other threads' frames must not keep what those frames refer to."""

import gc
import threading
import weakref

from kubecollective_worker.host import threads


def test_a_look_at_a_running_function_does_not_keep_its_argument():
    def call(argument):
        looking = threading.Thread(target=lambda: sum(1 for _ in threads.all_frames()))
        looking.start()
        looking.join()
        return weakref.ref(argument)

    gc.disable()
    try:
        argument = call(set())
        assert argument() is None
    finally:
        gc.enable()
