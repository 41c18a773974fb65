"""Real Jupyter kernels, which listen on Unix sockets only."""

import contextlib
import os
import sys
import tempfile
from dataclasses import dataclass, field

import nbclient
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec


@contextlib.contextmanager
def started(folder):
    """A kernel with this Python, which works in `folder` and has no settings of the user's."""
    with tempfile.TemporaryDirectory() as private:  # The path of a socket must be short.
        manager = KernelManager(transport="ipc", ip=f"{private}/socket")
        manager.connection_file = f"{private}/connection.json"
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        manager._kernel_spec = KernelSpec(argv=command, language="python")
        manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": private})
        try:
            yield manager
        finally:
            manager.shutdown_kernel()


def execute_notebook(notebook, folder):
    """Run all cells, and return the text that each has shown."""
    with started(folder) as manager:
        client = nbclient.NotebookClient(notebook, km=manager, timeout=300)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()
    return [
        "".join(
            output.get("text") or output.get("evalue") or output.data["text/plain"]
            for output in cell.outputs
        )
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@dataclass
class Shown:
    """What a notebook shows below a cell."""

    stdout: str = ""
    stderr: str = ""
    #: The last expression, by MIME type.
    data: dict = field(default_factory=dict)
    error: str = ""

    @property
    def value(self):
        assert not self.error, self.error
        return self.data.get("text/plain")


class Kernel:
    def __init__(self, manager):
        self.interrupt = manager.interrupt_kernel
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, source, on_output=lambda shown: None, typed=()):
        """`typed` has the user's answers to the cell's prompts."""
        shown, answers = Shown(), iter(typed)

        def take(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                setattr(shown, content["name"], getattr(shown, content["name"]) + content["text"])
                on_output(shown)
            elif message["msg_type"] == "execute_result":
                shown.data = content["data"]
            elif message["msg_type"] == "error":
                shown.error = "\n".join(content["traceback"])

        self.client.execute_interactive(
            source,
            timeout=120,
            stop_on_error=False,
            output_hook=take,
            stdin_hook=lambda _: self.client.input(next(answers)),
        )
        return shown
