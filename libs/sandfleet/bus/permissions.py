"""The subjects that a NATS user must be allowed, to make the JetStream calls of this package."""


def reading(stream: str, subject_filter: str) -> tuple[str, ...]:
    """What a `StreamReader` of that filter publishes to."""
    return (
        f"$JS.API.STREAM.INFO.{stream}",
        f"$JS.API.CONSUMER.CREATE.{stream}.*.{subject_filter}",
        *(f"$JS.API.CONSUMER.{verb}.{stream}.*" for verb in ("INFO", "MSG.NEXT", "DELETE")),
    )


def owning(stream: str) -> tuple[str, ...]:
    """What the service that creates, reads and prunes a stream publishes to."""
    return (
        *reading(stream, ">"),
        *(f"$JS.API.STREAM.{verb}.{stream}" for verb in ("CREATE", "UPDATE", "PURGE", "MSG.GET")),
        f"$JS.API.CONSUMER.DURABLE.CREATE.{stream}.*",
        f"$JS.API.CONSUMER.NAMES.{stream}",
        f"$JS.ACK.{stream}.>",
        f"$JS.ACK.*.*.{stream}.>",
    )


def writing_latest_values(stream: str) -> tuple[str, ...]:
    """As `owning`, for a `LatestValueWriter`, which deletes its old tombstones."""
    return (*owning(stream), f"$JS.API.STREAM.MSG.DELETE.{stream}")
