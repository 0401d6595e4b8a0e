"""`python -m zmoe_lab` is `zmoe-lab`."""

import sys

from zmoe_lab.cli import main

if __name__ == "__main__":
    sys.exit(main())
