"""A clock for the connector's scheduler that only the test moves."""


class Clock:
    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        return self.now
