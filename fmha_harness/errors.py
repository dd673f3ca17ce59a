"""The errors that users see as a message, never as a traceback."""


class HarnessError(Exception):
    """Wrong usage or set-up. The message names the cause and the fix."""


class SetupError(HarnessError):
    """Nothing can be launched until the user mends something: the run stops."""


class CaseError(HarnessError, ValueError):
    """A case, or a flag of one, that has no meaning."""
