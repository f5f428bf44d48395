"""The manual's example of a new reflected kind, which users' own kinds follow."""

from sandfleet.kube import Json, Resource
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds import KINDS
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.model.kind_spec import settings_for
from sandfleet.reflector.policy import Policy


class LimitRanges(Kind):
    name = "limitrange"
    resource = Resource("", "v1", "limitranges")
    source_kind = "LimitRange"

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        return copied(source, "spec")


def test_a_kind_needs_only_its_names_and_translate():
    kind, source = LimitRanges(), {"metadata": {"name": "small"}, "spec": {"limits": [{"type": "Pod"}]}}
    assert kind.translate(source, None, None) == {"spec": source["spec"]}
    assert (kind.sources, kind.copies) == ((kind.resource, True), (kind.resource, False))
    assert kind.is_source(source)


def test_a_kind_that_is_listed_gets_its_flags():
    settings = settings_for((*KINDS, LimitRanges())).model_construct()
    assert (settings.workers_of("limitrange"), settings.policy_of("limitrange")) == (16, Policy.DENY_LIST)


def test_a_kind_can_override_the_documented_methods():
    assert {"translate", "exclusion", "reflect"} <= vars(Kind).keys()
