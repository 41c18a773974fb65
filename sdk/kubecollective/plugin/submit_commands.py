"""The command that makes a job of a folder: `submit`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kubecollective.plugin.options import (
    GlobalOptions,
    Kubeconfig,
    KubeContext,
    Namespace,
    OutputFormat,
    SingleRole,
    print_json,
)

_EXAMPLE = "submit NAME -f group.yaml -- python train.py"


def add_to(app: typer.Typer) -> None:
    app.command("submit", cls=_CommandAfterDashes)(_submit)


class _CommandAfterDashes(TyperCommand):
    """Requires the command to be exactly the words after `--`.

    Otherwise `submit -f FILE -- python train.py` would create a job named python, and
    `submit NAME -f FILE python train.py -n 3` would create one in the namespace 3.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        after = args[args.index("--") + 1 :] if "--" in args else []
        left = super().parse_args(ctx, args)
        if list(ctx.params["command"] or ()) != after:
            ctx.fail("Give the job's name, then --, then its command, as in: " + _EXAMPLE)
        return left


def _submit(
    cli: typer.Context,
    new_name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the new job.")],
    file: Annotated[
        typer.FileBinaryRead,
        typer.Option("--filename", "-f", help="A group's manifest, or - for standard input."),
    ],
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND")] = None,
    role: SingleRole = None,
    folder: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The folder to upload.")
    ] = Path(),
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: OutputFormat = None,
) -> None:
    """Make a job of this folder, with no image to build.

    The command runs in a copy of the folder, which may hold 32 MiB, and 8 MiB once it is
    compressed. Without a command, the job runs the manifest's own.
    """
    from kubecollective.client.kube_client import KubeClient
    from kubecollective.plugin import job_manifest, manifest, submit, upload
    from kubecollective_worker.contracts.limits import describe_size

    options = GlobalOptions(namespace, context, kubeconfig, output)
    namespace, context, kubeconfig = options.target(cli)
    job = job_manifest.make(manifest.read_document(file), new_name, command or [], role, namespace)
    files = upload.gather(folder)
    archive = upload.archive(folder, files)
    if job.left_out:
        print(f"Left out, as a job has no use for it: {', '.join(job.left_out)}", file=sys.stderr)
    created = submit.create(KubeClient(job.namespace, context, kubeconfig), job, archive)
    if options.as_json(cli):
        print_json(created)
        return
    given = {"-n": job.namespace, "--context": context, "--kubeconfig": kubeconfig}
    where = shlex.join(word for flag, value in given.items() if value for word in (flag, value))
    count = f"{len(files)} file{'s' * (len(files) != 1)}"
    print(f"Submitted {job.name}, with {count} in {describe_size(max(len(archive), 1024))}.")
    if job.spec.suspend:
        print("It starts once you set its spec.suspend to false.")
    print(f"To follow it: kubectl collective logs {job.name} -f {where}".rstrip())
