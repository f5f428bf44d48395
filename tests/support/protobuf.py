"""Leader locks in Kubernetes' protobuf, written without the proxy's own code."""

import json


def _field(number, content):
    content = content.encode() if isinstance(content, str) else content
    high, low = divmod(len(content), 128)
    return bytes([number << 3 | 2, *([low | 128, high] if high else [low])]) + content


def lock_in_protobuf(kind, name, holder):
    if kind == "Lease":
        fifteen_seconds = bytes([2 << 3, 15])
        version = "coordination.k8s.io/v1"
        obj = _field(1, _field(1, name)) + _field(2, _field(1, holder) + fifteen_seconds)
    else:
        record = json.dumps({"holderIdentity": holder})
        annotation = _field(1, "control-plane.alpha.kubernetes.io/leader") + _field(2, record)
        version, obj = "v1", _field(1, _field(1, name) + _field(12, annotation))
    return b"k8s\0" + _field(1, _field(1, version) + _field(2, kind)) + _field(2, obj)
