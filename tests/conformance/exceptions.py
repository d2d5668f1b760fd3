"""Every entry that is compared more loosely than the rest, each with its reason."""

UNINITIALISED = dict.fromkeys(
    ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"],
    "the values are uninitialised memory",
)
CANONICAL = {}
OTHER_STRIDES = {}
def tolerance(name, dtype): return None
def exclusion(name, dtype): return None
