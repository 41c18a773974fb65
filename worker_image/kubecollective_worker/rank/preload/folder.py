"""The files through which a starter and its rank's processes talk."""

from __future__ import annotations

import shutil

from kubecollective_worker.host import rundir

#: Tells a process to do one of the two below. `sitecustomize` has the same three values.
VARIABLE = "KUBECOLLECTIVE_PRELOAD"
RECORD, WAIT = "record", "wait"


class Folder:
    def __init__(self, local_rank: int) -> None:
        self.path = rundir.path() / f"preload-{local_rank}"
        #: As JSON, the arguments of the Python that runs the script. Missing until one does.
        self.arguments = self.path / "arguments"
        #: What the script has imported since its last cold start.
        self.imports = self.path / "imports"
        #: As JSON, the first module that cannot be preloaded, and why.
        self.limit = self.path / "limit"
        #: As JSON, the variables that differ from the waiting process's. Null unsets one.
        self.changes = self.path / "changes"
        #: A named pipe, readable once the script shall run. Nobody reads it, so it stays so.
        self.release = self.path / "release"
        #: The output of a waiting process, which becomes its attempt's log.
        self.log = self.path / "log"
        #: It exists while the waiting process does not know which rank it will be.
        self.in_spare = self.path / "in-spare"

    def empty(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()
