"""The error that users see without a traceback."""


class InputError(ValueError):
    """Bad data, settings or files. The message names the place, the cause and the way out."""
