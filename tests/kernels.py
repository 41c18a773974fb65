"""Real Jupyter kernels, which listen on Unix sockets only."""

import contextlib
import os
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field

import nbclient
import nbformat
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from hack import paths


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


def check_example(folder, first_cell):
    """Execute examples/notebook.ipynb, after `first_cell`, and check what it shows."""
    notebook = nbformat.read(paths.ROOT / "examples/notebook.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first_cell))
    with started(folder) as manager:
        client = nbclient.NotebookClient(notebook, km=manager, timeout=300)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()
    shown = {cell.id: "".join(map(_text, cell.get("outputs", ()))) for cell in notebook.cells}
    assert "Ready: 2/2 ranks" in shown["create"]
    assert shown["first-cell"].endswith("ready on cpu\n[ranks 0-1] 3")
    assert shown["typo"].startswith("rank 1 raised KeyError: 'modle'")
    assert shown["after-typo"] == "[ranks 0-1] y = 3.00x + 1.00\n"
    assert round(float(shown["value"]), 2) == 3
    assert zipfile.is_zipfile(folder / "results/line.pt")


def _text(output):
    return output.get("text") or output.get("evalue") or output.data.get("text/plain", "")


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
