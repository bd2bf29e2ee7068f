"""The same as `onav pack`, for jobs that call a script."""

import sys

from onav.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "pack")
    sys.exit(main())
