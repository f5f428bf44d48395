import json

from hypothesis import given
from hypothesis import strategies as st

from sandfleet.kube import Resource
from sandfleet.kube.decoding import MAX_DEPTH, decode
from sandfleet.resources.names import SANDBOXES
from sandfleet.watcher.redaction import encode

META = {"name": "a", "uid": "u", "resourceVersion": "1"}


def test_g8_a_clusters_credentials_are_stripped_from_puts_and_tombstones():
    resource = Resource("cluster.clusterpedia.io", "v1alpha2", "pediaclusters")
    for type_ in ("put", "delete"):
        spec = dict.fromkeys(("kubeconfig", "tokenData", "caData", "certData", "keyData"), "secret") | {
            "apiserver": "a"
        }
        meta = META | {
            "annotations": dict.fromkeys(
                ("kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original"), "secret"
            )
        }
        message = json.loads(encode(type_, "hub", resource, {"metadata": meta, "spec": spec}, 1000))
        assert message["partial"]
        assert message["object"] == {"metadata": META | {"annotations": {}}, "spec": {"apiserver": "a"}}


def test_an_oversized_sandbox_keeps_its_lock_and_its_timer():
    meta = META | {"annotations": {"lock": "kept", "big": "x" * 900}}
    obj = {"metadata": meta, "spec": {"template": {"a": "x" * 900}, "shutdownTime": "then"}}
    kept = json.loads(encode("put", "hub", SANDBOXES, obj, 500))["object"]
    assert (kept["metadata"]["annotations"], kept["spec"]) == ({"lock": "kept"}, {"shutdownTime": "then"})


@given(*[st.dictionaries(st.text(max_size=5), st.text(max_size=300), max_size=6)] * 3)
def test_any_object_fits_and_keeps_its_identity(labels, annotations, data):
    obj = {"metadata": META | {"labels": labels, "annotations": annotations}, "data": data}
    whole = json.loads(json.dumps(obj))
    body = encode("put", "hub", SANDBOXES, obj, 300)
    message = json.loads(body)
    assert len(body) <= 300
    assert META.items() <= message["object"]["metadata"].items()
    assert message["partial"] == (message["object"] != whole)


def test_an_absurdly_deep_object_does_not_hide_its_neighbours():
    body = b'[{"a": "]}\\"[", "deep": ' + b"[" * 5000 + b'"]"' + b"]" * 5000 + b'}, {"b": 1}]'
    first, second = decode(body)
    assert (first["a"], second) == (']}"[', {"b": 1})
    assert json.dumps(first["deep"]) == "[" * (MAX_DEPTH - 3) + "null" + "]" * (MAX_DEPTH - 3)
