"""Searches what NATS, the inventory and the logs have on disk for marked values (G8)."""

import base64


def sightings(rig, values):
    """`values` has a list of texts for each kind. Returns the places where each kind is."""
    places = [
        *((f"stream {each.name}", each) for each in rig.nats.stream_directories()),
        ("inventory", rig.stack.directory / "postgres"),
        ("logs", rig.stack.directory / "logs"),
    ]
    needles = {
        kind: [
            form for text in texts for form in (text.encode(), base64.b64encode(text.encode()).rstrip(b"="))
        ]
        for kind, texts in values.items()
    }
    found = {kind: set() for kind in values}
    for place, directory in places:
        for path in directory.rglob("*"):
            try:
                content = path.read_bytes() if path.is_file() else b""
            except FileNotFoundError:  # The servers are running.
                continue
            for kind, forms in needles.items():
                if any(form in content for form in forms):
                    found[kind].add(place)
    return found
