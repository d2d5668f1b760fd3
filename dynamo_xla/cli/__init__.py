"""The `dynamo-xla` command."""

import importlib
import sys
from collections.abc import Sequence

from dynamo_xla.cli.arguments import parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    # Imported only now, so that --help and usage errors do not wait for torch.
    from dynamo_xla.errors import GraphBreakError, LoweringError
    from dynamo_xla.model import ModelError

    try:
        return importlib.import_module(f"dynamo_xla.cli.{arguments.command}").main(arguments)
    except (ModelError, GraphBreakError, LoweringError, OSError) as error:
        print(f"dynamo-xla: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
