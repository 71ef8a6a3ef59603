"""Errors whose message says it all: widgets and commands show no traceback for them."""


class LabError(RuntimeError):
    pass


class Refused(LabError):
    """This GPU cannot run this point of an experiment."""
