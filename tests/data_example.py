"""A copy of examples/data that runs under `tests/data_job.py`, and the check of what it prints."""

import json
import re
import shutil
from collections import Counter, defaultdict

from hack import paths

ROWS, EPOCHS, RANKS = 4096, 2, 2
COMMAND = ["python", "data_job.py"]


def copy_to(folder):
    shutil.copytree(paths.ROOT / "examples/data", folder, dirs_exist_ok=True)
    shutil.copy(paths.ROOT / "tests/data_job.py", folder)


def check(lines):
    """`lines` has a rank and a text for each line of one attempt."""
    epoch_of, seen = Counter(), defaultdict(list)
    for rank, text in lines:
        if text.startswith("batch "):
            rows, in_cpu_pod = json.loads(text.removeprefix("batch "))
            assert in_cpu_pod
            seen[epoch_of[rank]] += rows
        elif ended := re.match(r"epoch \d+: (\d+) rows", text):
            assert int(ended[1]) == ROWS // RANKS
            epoch_of[rank] += 1
    assert [sorted(rows) for rows in seen.values()] == [list(range(ROWS))] * EPOCHS
