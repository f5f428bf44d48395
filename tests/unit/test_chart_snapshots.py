import pytest

from tests.support.chart import container_of, environment, render

pytestmark = pytest.mark.system

KEEPER = ("Deployment", "sandfleet-snapshot-keeper")
VOLUME = ("PersistentVolumeClaim", "sandfleet-snapshots")


def test_by_default_one_replica_has_a_volume_that_helm_keeps():
    objects = render({"defaults": {"replicas": 2}})
    spec = objects[KEEPER]["spec"]
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
    assert {"claimName": VOLUME[1]} in [
        v.get("persistentVolumeClaim") for v in spec["template"]["spec"]["volumes"]
    ]
    assert objects[VOLUME]["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    with pytest.raises(RuntimeError, match="needs a store that they share"):
        render({"services": {"snapshot-keeper": {"replicas": 2}}})


def test_with_no_sign_of_a_storage_class_there_is_no_keeper():
    assert not {KEEPER, VOLUME} & render({"nats": {"storage": {"persistent": False}}}).keys()


def test_a_bucket_takes_the_volumes_place_and_its_secret_is_kept_from_the_services():
    bucket = {"url": "gs://b/p", "credentialsSecret": "keys", "serviceAccountAnnotations": {"role": "r"}}
    objects = render({"snapshots": bucket, "defaults": {"replicas": 2}})
    assert VOLUME not in objects and objects[KEEPER]["spec"]["replicas"] == 2
    assert environment(objects[KEEPER], lambda *_: "")["SANDFLEET_SNAPSHOT_STORE"] == "gs://b/p"
    workloads = [key for key in objects if key[0] in ("Deployment", "StatefulSet")]
    assert [key for key in workloads if "envFrom" in container_of(objects[key])] == [KEEPER]
    assert objects["ServiceAccount", KEEPER[1]]["metadata"]["annotations"] == {"role": "r"}
    assert "'keys'" in str(objects["ValidatingAdmissionPolicy", "sandfleet-secrets"])
