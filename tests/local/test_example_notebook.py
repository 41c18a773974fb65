"""examples/notebook.ipynb in a real kernel, with a local group in place of one on a cluster."""

from tests import kernels

ON_THIS_HOST = """
import kubecollective as kc
kc.create = lambda name, spec: kc.local(spec, name=name)
"""


def test_the_example_learns_its_line_in_spite_of_its_typo(tmp_path):
    kernels.check_example(tmp_path, ON_THIS_HOST)
