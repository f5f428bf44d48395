import orjson
import pytest

from sandfleet.kube.errors import Conflict, Forbidden, QuotaConflict, error_for


@pytest.mark.parametrize(
    ("reason", "kind", "message", "meaning"),
    [
        ("AlreadyExists", "pods", "it exists", Conflict),
        ("Conflict", "pods", "it has been modified", Conflict),
        ("AlreadyExists", "resourcequotas", "it exists", Conflict),
        ("Conflict", "resourcequotas", "it has been modified", QuotaConflict),
        ("Conflict", "clusterresourcequotas", "it has been modified", QuotaConflict),
        ("Conflict", "pods", 'admission webhook "example.com" denied the request', Forbidden),
    ],
)
def test_a_409_is_a_conflict_only_if_it_is_about_the_object_itself(reason, kind, message, meaning):
    body = orjson.dumps({"reason": reason, "message": message, "details": {"name": "a", "kind": kind}})
    assert type(error_for(409, body)) is meaning
