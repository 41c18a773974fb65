"""examples/notebook.ipynb in a real kernel, with a local group in place of one on a cluster."""

import re

from hack import paths
from tests import kernels

ON_THIS_HOST = """
import kubecollective as kc
kc.create = lambda name, spec: kc.local(spec, name=name)
"""


def test_the_example_learns_its_line_in_spite_of_its_typo(tmp_path):
    kernels.check_example(tmp_path, ON_THIS_HOST)


def test_the_saved_outputs_hold_no_path_of_the_host_that_made_them():
    text = (paths.ROOT / "examples/notebook.ipynb").read_text()
    assert "[ranks 0-1] y = 3.00x + 1.00" in text
    assert re.findall(r"""[ "'](/\w+/\S*)""", text) == []
