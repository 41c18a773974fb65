"""Install conda-forge packages into a folder: `python -m hack.conda FOLDER SPEC...`.

This is a process of its own because py-rattler's threads can crash an interpreter that is
shutting down, after the work is done.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler

from hack import paths


async def install(prefix: Path, specs: list[str]) -> None:
    downloads = paths.cache() / "conda"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # rattler's exceptions have no common base
        print(" ".join(str(error).split()), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
