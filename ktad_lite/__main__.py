"""``python -m ktad_lite`` is the ``ktad`` command."""

import sys

from ktad_lite.cli import main

if __name__ == "__main__":
    sys.exit(main())
