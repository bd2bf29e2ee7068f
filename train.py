"""The same as `onav train`."""

import sys

from onav.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
