"""Bodies on the two streams that people tail."""

from datetime import datetime
from typing import Any, Self

from pydantic import Field, model_validator

from sandfleet.messages.actors import Actor
from sandfleet.messages.base import Model
from sandfleet.messages.event_types import severity_of


class ObjectMessage(Model):
    """One change to a Kubernetes object, as the watcher publishes it."""

    type: str
    """put, or delete with the object's last known state."""
    cluster: str
    partial: bool = False
    """Secret or oversized parts were left out. Read the API server for the rest."""
    object: dict[str, Any]


class EventData(Model):
    message: str
    """What happened and why, in one line."""
    cluster: str | None = None
    namespace: str | None = None
    pool: str | None = None
    owner: str | None = None
    claim: str | None = None
    sandbox: str | None = None
    object: str | None = None
    """Its kind and name, such as ConfigMap/settings."""
    reason: str | None = None
    """A word to branch on, such as an error code."""
    destination: str | None = None
    """What a sandbox was kept from reaching: a host or an address, with the port."""
    actor: Actor | None = None
    """In an audit event, who did it."""
    template: str | None = None
    """In an audit event, the sandbox's built template."""
    build: str | None = None
    features: list[str] | None = None
    """In an audit event, the sandbox's features."""


class Event(Model):
    """A CloudEvents 1.0 event in structured JSON."""

    specversion: str = Field(default="1.0")
    id: str
    source: str
    """sandfleet/<service>"""
    type: str
    """io.sandfleet.<type>, or io.sandfleet.audit.<type>"""
    time: datetime
    subject: str | None = None
    datacontenttype: str = "application/json"
    severity: str = ""
    """info, warning or error."""
    data: EventData

    @model_validator(mode="after")
    def _has_severity(self) -> Self:
        """An event that was stored without one has that of its type."""
        if not self.severity:
            self.severity = severity_of(self.service, self.kind)
        return self

    @property
    def service(self) -> str:
        return self.source.rpartition("/")[2]

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]
