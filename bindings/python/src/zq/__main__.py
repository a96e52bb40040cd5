"""The zq command."""

import os
import signal
import subprocess
import sys

from ._library import COMMAND


def main() -> None:
    if sys.platform == "win32":  # exec would return to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call([COMMAND, *sys.argv[1:]]))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execv(COMMAND, [str(COMMAND), *sys.argv[1:]])


if __name__ == "__main__":
    main()
