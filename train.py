"""The same as `onav train`."""

import sys

from onav.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
