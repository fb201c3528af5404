"""`python -m ormf.flows` is the `ormf` command."""

import sys

from ormf.flows.cli import main

sys.exit(main())
