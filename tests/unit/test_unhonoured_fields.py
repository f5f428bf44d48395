import pytest

from sandfleet.resources.sandboxes.templates import InvalidSpec, sandbox_from, template_of

POD = {"spec": {"containers": [{"name": "main"}]}}
VOLUME = {"metadata": {"name": "home"}, "spec": {}}


def check(pod, volume, *, in_use=False):
    spec = {"template": POD | pod, "volumeClaimTemplates": [VOLUME | volume]}
    template_of(spec, None).check_honoured(in_use=in_use)


@pytest.mark.parametrize("in_use", [False, True])
@pytest.mark.parametrize(
    ("pod", "volume", "named"),
    [
        ({"hostUsers": False}, {}, "spec.template.hostUsers"),
        ({"kind": "Deployment"}, {}, "spec.template.kind"),
        ({"metadata": {"runtimeClassName": "gvisor"}}, {}, "spec.template.metadata.runtimeClassName"),
        ({}, {"storageClassName": "encrypted"}, "spec.volumeClaimTemplates[0].storageClassName"),
        ({"\x1b[2J": 1}, {}, r"spec.template['\x1b[2J']"),
    ],
)
def test_an_unknown_field_is_refused_by_name(pod, volume, named, in_use):
    with pytest.raises(InvalidSpec) as refusal:
        check(pod, volume, in_use=in_use)
    assert str(refusal.value).startswith(f"{named}: ")


@pytest.mark.parametrize("metadata", [{"name": "worker"}, {"labels": {"sandfleet.io/owner": "me"}}])
def test_metadata_that_only_we_set_is_refused_unless_a_pool_runs_with_it(metadata):
    check({"metadata": metadata}, {}, in_use=True)
    with pytest.raises(InvalidSpec, match=r"spec\.template\.metadata\.(name|labels\['sandfleet)"):
        check({"metadata": metadata}, {})


def test_what_tools_write_out_asks_for_nothing():
    written = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "status": {"phase": "Pending"}}
    check({"metadata": {"creationTimestamp": None}}, written)


def test_a_reserved_label_of_a_template_in_use_reaches_no_sandbox():
    labels = {"team": "a", "sandfleet.io/owner": "me"}
    template = template_of({"template": POD | {"metadata": {"labels": labels}}}, None)
    made = sandbox_from(template, "default", "pool", "member")["metadata"]["labels"]
    assert made.keys() & labels.keys() == {"team"}
