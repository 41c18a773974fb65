"""Keeps what is needed to debug a finding, because the group is deleted when the soak ends."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from bench.soak.checks import Finding, Observed
from bench.soak.target import Target


def save(folder: Path, findings: Sequence[Finding], seen: Observed | None, target: Target) -> None:
    """Write the findings, the statuses, Events and records that led to them, and the logs."""

    def write(name: str, lines: Iterable[str]) -> None:
        (folder / name).write_text("".join(f"{line}\n" for line in lines))

    folder.mkdir(parents=True, exist_ok=True)
    about = [str(seen.fault), f"The call raised: {seen.error!r}"] if seen else []
    write("findings.txt", [*about, *(f"{each.kind}: {each.message}" for each in findings)])
    statuses = [seen.before, *seen.statuses] if seen else target.statuses()
    write("statuses.jsonl", (s.model_dump_json(by_alias=True, exclude_none=True) for s in statuses))
    write("events.jsonl", map(json.dumps, (seen.events if seen else target.events()) or ()))
    write("records.jsonl", (json.dumps(asdict(each)) for each in (seen.records if seen else ())))
    target.save_logs(folder)
    print(f"     The evidence is in {folder}", flush=True)
