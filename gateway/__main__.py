"""`python -m gateway` is `llama-gateway`."""

import sys

from gateway.cli.main import main

sys.exit(main())
