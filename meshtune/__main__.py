import sys

from meshtune.cli import main

sys.exit(main())
