"""How a simulated launch ends early.

The first two are no `Exception`, so that a kernel's own `except Exception` can't fall back to other code and
hide it.
"""


class BadAccess(BaseException):
    """The kernel accessed memory that is not its own, or raced with itself."""


class NotSimulated(BaseException):
    """The kernel needs something that the simulator lacks. That is no fault of the kernel's."""


class DeviceAssert(RuntimeError):
    """A `tl.device_assert` failed."""
