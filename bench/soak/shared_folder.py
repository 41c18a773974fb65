"""The soak's side of the folder that it shares with a group's ranks."""

import json
import shutil
import threading
from dataclasses import asdict
from pathlib import Path

from bench.soak import workload
from bench.soak.workload import Order, Record

#: The name under which the ranks import `workload`.
MODULE = "soak_workload"


class SharedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._records: list[Record] = []
        self._offset = 0
        self._reading = threading.Lock()
        path.mkdir(parents=True)
        shutil.copyfile(workload.__file__, path / f"{MODULE}.py")
        (path / workload.RECORDS).touch()
        # A pod runs as another user.
        path.chmod(0o777)
        (path / workload.RECORDS).chmod(0o666)
        self.give(Order())

    def give(self, order: Order) -> None:
        """Replace the order, at once and whole, and take back the last release."""
        (self.path / workload.RELEASED).unlink(missing_ok=True)
        new = self.path / f"{workload.ORDER}.new"
        new.write_text(json.dumps(asdict(order)))
        new.chmod(0o644)
        new.replace(self.path / workload.ORDER)

    def release(self) -> None:
        """Let a call that repeats its round return."""
        (self.path / workload.RELEASED).touch()

    def records(self, since: int = 0) -> list[Record]:
        """What the ranks have recorded, in the order of writing, without the first `since`."""
        with self._reading, (self.path / workload.RECORDS).open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    self._records.append(Record(**json.loads(line)))
            return self._records[since:]
