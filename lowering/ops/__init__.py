"""The op table, one file per family. Importing a file registers its rules and padding rules."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
