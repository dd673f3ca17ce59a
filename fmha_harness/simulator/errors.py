"""How a simulated launch ends early.

The first two are no `Exception`, so that a kernel's own `except Exception` can't fall back to other code and
hide it.
"""


class BadAccess(BaseException):
    """The kernel accessed memory that is not its own, or raced with itself."""

    def __init__(self, line: str, text: str) -> None:
        super().__init__(line, text)
        self.line, self.text = line, text

    def __str__(self) -> str:
        return f"{self.line}: {self.text}"


class NotSimulated(BaseException):
    """The kernel needs something that the simulator lacks. That is no fault of the kernel's."""


class DeviceAssert(RuntimeError):
    """A `tl.device_assert` failed."""
