"""The part of the status that describes a detached `kubectl collective run`."""

from datetime import datetime, timezone

from kubecollective.api.model import Model
from kubecollective.api.times import Time
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, MAX_MESSAGE
from kubecollective_worker.contracts.runs import MAX_COMMAND, RunReport
from kubecollective_worker.contracts.text import plain


class DetachedRun(Model):
    role: str = ""
    """The role on which it runs."""

    id: str = ""
    """Identifies the run. Its command finds this in `TORCHELASTIC_RUN_ID`."""

    command: str = ""
    """The first 200 characters of the command."""

    state: str = ""
    """`Queued`, `Running`, `Succeeded`, `Failed`, `TimedOut`, `Stopped`, or `Lost` if the
    coordinator was lost first."""

    start_time: Time | None = None
    """When it began to run, or until then, when it was queued."""

    completion_time: Time | None = None
    """When it ended."""

    message: str | None = None
    """Why it did not succeed."""

    rank: int | None = None
    """The rank that failed first."""

    exit_code: int | None = None
    """The exit code of the command, if it ended by itself."""

    log_tail: str | None = None
    """The end of the failed rank's output, kept here because the pod may be gone."""

    @classmethod
    def from_report(cls, report: RunReport) -> "DetachedRun":
        """A coordinator runs beside its users' code, so its texts are cleaned and cut."""
        return cls(
            role=plain(report.role)[:63],
            id=plain(report.id)[:64],
            command=plain(report.command)[:MAX_COMMAND],
            state=plain(report.state)[:64],
            start_time=_timestamp(report.began),
            completion_time=_timestamp(report.ended) if report.ended else None,
            message=plain(report.message)[:MAX_MESSAGE] or None,
            rank=report.rank,
            exit_code=report.exit_code,
            log_tail=plain(report.log_tail)[-MAX_LOG_TAIL:] or None,
        )


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
