import sys

from suregrad.cli import main

sys.exit(main())
