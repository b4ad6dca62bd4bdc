"""Objects that run code in their receiver."""


class Call:
    """Unpickles as a call."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def echo(value):
    return value
