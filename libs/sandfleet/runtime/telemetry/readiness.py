"""What a service still waits for before /readyz passes."""


class Gate:
    """One condition of readiness. It starts closed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.waiting_for: str | None = name

    def open(self) -> None:
        self.waiting_for = None

    def close(self, cause: object) -> None:
        self.waiting_for = f"{self._name}: {cause}"


class Readiness:
    """The gates of one service."""

    def __init__(self) -> None:
        self._gates: dict[str, Gate] = {}
        self.requires_nats = True

    def gate(self, name: str) -> Gate:
        """`name` completes "waiting for". The new gate replaces an earlier gate of that name."""
        self._gates[name] = Gate(name)
        return self._gates[name]

    def stop_requiring_nats(self) -> None:
        """For a service that can do its main work while NATS is away."""
        self.requires_nats = False

    def waiting_for(self) -> list[str]:
        return [gate.waiting_for for gate in self._gates.values() if gate.waiting_for]
