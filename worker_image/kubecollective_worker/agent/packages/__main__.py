"""Does one installation, as the request in its working directory says, and writes the answer."""

from __future__ import annotations

import json
import os
from pathlib import Path

from kubecollective_worker.agent.packages.installation import Installation
from kubecollective_worker.agent.packages.installers import InstallError
from kubecollective_worker.agent.packages.pod import ANSWER, REQUEST


def main(work: Path) -> None:
    request = json.loads((work / REQUEST).read_text())
    answer: dict[str, object]
    try:
        os.chdir(request["cwd"])  # The user's settings may name files relative to it.
        installation = Installation(work)
        if "pins" in request:
            installation.install_pins(request["pins"])
            answer = {"pins": request["pins"]}
        else:
            answer = {"pins": installation.resolve(request["requirements"], request["prefer"])}
    except InstallError as error:
        answer = {"failure": str(error)}
    except Exception as error:
        answer = {"failure": f"{type(error).__name__}: {error}"}
    (work / ANSWER).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(Path.cwd())
