import sys

from fmha_harness.cli import main

sys.exit(main())
