import sys

from dynamo_xla.cli import main

sys.exit(main())
