"""Numbers from the environment."""

import os


def integer(default: int, *names: str, minimum: int = 0) -> int:
    """The first of the named variables that is set."""
    for name in names:
        text = os.environ.get(name, "").strip()
        if not text:
            continue
        if not text.isdecimal() or int(text) < minimum:
            raise ValueError(f"{name} is {text!r}. Set it to a whole number from {minimum} up.")
        return int(text)
    return default
