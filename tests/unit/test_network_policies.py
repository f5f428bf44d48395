import pytest

from sandfleet.reflector.state.network_policies import NetworkPolicy
from sandfleet.resources.names import CLAIMED_LABEL, POOL_LABEL


@pytest.mark.parametrize(
    ("selector", "selects"),
    [
        ({}, True),
        ({"matchLabels": {"app": "agent"}}, True),
        ({"matchLabels": {"app": "db"}}, False),
        ({"matchLabels": {POOL_LABEL: "python"}}, True),
        ({"matchLabels": {POOL_LABEL: "node"}}, False),
        ({"matchLabels": {CLAIMED_LABEL: "true"}}, True),
        ({"matchLabels": {CLAIMED_LABEL: "true", "app": "db"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}, False),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["db"]}]}, True),
    ],
)
def test_a_policy_counts_for_a_pool_if_it_could_select_one_of_its_sandboxes(selector, selects):
    metadata = {"namespace": "shop", "name": "policy", "uid": "uid-1", "resourceVersion": "1"}
    policy = NetworkPolicy.read("hub", {"metadata": metadata, "spec": {"podSelector": selector}})
    assert policy.may_select_sandboxes("python", {"app": "agent"}) == selects
