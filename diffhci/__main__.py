import sys

from diffhci.cli.main import main

sys.exit(main())
