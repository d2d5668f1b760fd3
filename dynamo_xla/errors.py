"""The errors and the warning that users see."""


class GraphBreakError(RuntimeError):
    """Code that had to run as one XLA execution cannot. Names the line, the cause and a fix."""


class LoweringError(RuntimeError):
    """A rule failed while it built the XLA program. This is never turned into a fallback."""


class OutOfBounds(IndexError, RuntimeError):
    """For ops where eager raises either of these, depending on the kernel that it picks."""


class XlaWarning(UserWarning):
    """Something runs correctly, but in eager or more slowly than it could."""
