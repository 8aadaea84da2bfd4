class Error(Exception):
    """Every failure that Tensorkiln reports."""

    __module__ = "tensorkiln"


class InvalidError(Error, ValueError):
    """A failure caused by a model, a setting or an input, rather than by the machine."""

    __module__ = "tensorkiln"
