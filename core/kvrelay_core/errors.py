"""The error that an operator can act on."""


class SetupError(Exception):
    """A process cannot start or carry on as configured.

    The message names the cause and is shown as it is, without a traceback.
    """
