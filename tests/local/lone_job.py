"""A job that only SIGKILL stops, and that reports any earlier attempt that still runs.

Each rank and its daemon write their pids to a file that names the attempt by its master's port.
"""

import os
import signal
import subprocess
import time
from pathlib import Path

from kubecollective_worker.host import procfs

signal.signal(signal.SIGTERM, signal.SIG_IGN)
attempt, rank = os.environ["MASTER_PORT"], os.environ["RANK"]
for file in Path().glob("pids-*"):
    running = [pid for pid in file.read_text().split() if not procfs.gone(int(pid))]
    if running and not file.name.startswith(f"pids-{attempt}-"):
        Path("overlap").write_text(f"attempt {attempt} began while {running} of {file} ran")
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
Path(f"pids-{attempt}-{rank}").write_text(f"{os.getpid()} {daemon.pid}")
time.sleep(600)
