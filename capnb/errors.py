"""The errors and warnings that a user can act on."""


class CapnbError(Exception):
    """A mistake in the input or the environment. The message names the cause and the fix."""


class CapnbWarning(UserWarning):
    """The work went on, but the result may not be what was expected."""
