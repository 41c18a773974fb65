"""A client that only claims another Python. tests/matrix/pythons runs it on real ones."""

import sys

from tests import other_python

CLAIM_ANOTHER_PYTHON = """
import dataclasses, runpy, sys, typing, unittest.mock
with unittest.mock.patch("sys.version_info", unittest.mock.Mock(major=3, minor=4)):
    import kubecollective_worker.contracts.calls
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def test_a_scripts_functions_classes_and_cells_travel_as_source(local_group, tmp_path):
    other_python.run_client(local_group, tmp_path, sys.executable, "-c", CLAIM_ANOTHER_PYTHON)
