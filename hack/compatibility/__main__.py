"""Compare this checkout's public surface with the release's, or record the release."""

import argparse
import sys

from hack import paths
from hack.compatibility import breaks, recording, release, surface
from hack.errors import SetupError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hack.compatibility", description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("check", help="list what this checkout has lost of the release's surface")
    verbs.add_parser("record-surface", help="record the release's public surface")
    verbs.add_parser("record-cluster", help="record its objects and plugin output; needs root")
    verb = parser.parse_args().verb

    if verb == "record-surface":
        surface.RECORDED.write_text(surface.dumps(surface.read(release.tree())))
    elif verb == "record-cluster":
        recording.record()
    elif lost := breaks.in_surface(surface.load(), surface.read(paths.ROOT)):
        print("\n".join(lost), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (SetupError, TimeoutError) as error:
        sys.exit(str(error))
