"""The same as `onav record`, for jobs that call a script."""

import sys

from onav.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "record")
    sys.exit(main())
