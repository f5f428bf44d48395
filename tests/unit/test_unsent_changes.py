"""The edits of an offloaded pod that its running copy does not get."""

from sandfleet.reflector.kinds.pod.pod_spec import unsent_changes


def pod(limits, **spec):
    return {"spec": {"containers": [{"name": "main", "resources": {"limits": limits}}], **spec}}


def test_a_resize_and_an_ephemeral_container_are_named_and_the_members_defaults_are_not():
    copy = pod({"cpu": "1", "memory": "1Gi"})
    assert unsent_changes(pod({"cpu": "1"}), copy) == []
    assert unsent_changes(pod({"cpu": "2"}, ephemeralContainers=[{"name": "debug"}]), copy) == [
        "its ephemeral containers",
        "the resources that main asks for",
    ]
