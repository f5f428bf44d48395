import pytest

from sandfleet.claimer.model.sizes import size_of


def size_with(**limits):
    return size_of(
        {"template": {"spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]}}}
    )


@pytest.mark.parametrize(
    ("text", "cpus"),
    [(".5", 0.5), ("+1", 1), ("5e-1", 0.5), ("250000u", 0.25), ("1500m", 1.5), (0.1, 0.1), (2, 2)],
)
def test_cpus_are_read_as_kubernetes_reads_them(text, cpus):
    assert size_with(cpu=text).cpus == cpus


@pytest.mark.parametrize(
    ("text", "amount"), [(".5Gi", 2**29), ("1Ei", 2**60), ("1e999999", 2**62), ("1e99999999999", 2**62)]
)
def test_memory_is_read_up_to_a_limit(text, amount):
    assert size_with(memory=text).memory_bytes == amount


@pytest.mark.parametrize(
    "value", ["", "lots", "NaN", "sNaNGi", "-1", "9e999999Ei", None, True, [1], {"a": 1}]
)
def test_what_is_no_amount_counts_as_none(value):
    assert size_with(memory=value).memory_bytes == 0
