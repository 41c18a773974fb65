"""A process of the real operator, with its probes, metrics and log."""

import http.client
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from hack.waiting import wait_for


class ReplicaProcess:
    def __init__(self, name: str, port: int, environment: Mapping[str, str], log: Path) -> None:
        self.name, self._port, self._log = name, port, log
        own = {"KUBECOLLECTIVE_IDENTITY": name, "KUBECOLLECTIVE_PORT": str(port)}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "kubecollective_operator"],
                env={**inherited, **own, **environment},
                stdout=output,
                stderr=output,
            )

    def stop(self) -> int:
        """Send SIGTERM, as a kubelet does. Return its exit code."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def get(self, path: str) -> tuple[int, str]:
        """The status and the text. The status is 0 until it listens."""
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} has ended:\n{self._log.read_text()[-3000:]}")
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionError:
            return 0, ""
        finally:
            connection.close()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of `kubecollective_NAME` that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"kubecollective_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_until_ready(self) -> None:
        wait_for(lambda: self.get("/readyz")[0] == 200, f"{self.name} to be ready", 120)

    def wait_until_leading(self) -> None:
        wait_for(lambda: self.metric("leader"), f"{self.name} to lead", 120)

    def log(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_mebibytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024
