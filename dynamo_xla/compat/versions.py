"""The installed versions, and the newest ones that the tests have run on."""

import re

import jaxlib.version
import torch


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


TORCH, JAXLIB = _numbers(torch.__version__), _numbers(jaxlib.version.__version__)
NEWEST_TORCH, NEWEST_JAXLIB = (2, 16), (0, 12)


def untested() -> list[str]:
    """The installed packages that are newer than any tested one, each with its version."""
    pairs = {"torch": (TORCH, NEWEST_TORCH), "jax": (JAXLIB, NEWEST_JAXLIB)}
    return [
        f"{name} {'.'.join(map(str, found))}"
        for name, (found, newest) in pairs.items()
        if found[:2] > newest
    ]


def tested_requirements() -> str:
    """As arguments for pip."""
    pairs = {"torch": NEWEST_TORCH, "jax": NEWEST_JAXLIB}
    return " ".join(f'"{name}<{major}.{minor + 1}"' for name, (major, minor) in pairs.items())
