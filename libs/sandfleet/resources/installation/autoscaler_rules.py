"""What the API server itself refuses of a PoolAutoscaler."""

from sandfleet.kube import Json
from sandfleet.resources.installation.crd_rules import require
from sandfleet.resources.names import GROUP

_AMOUNT = "type(self) == int ? self >= 0 : self.matches('^(100|[0-9]{1,2})%$')"
_CRON_VALUES = (
    "[0-5]?[0-9]",
    "[01]?[0-9]|2[0-3]",
    "0?[1-9]|[12][0-9]|3[01]|LW?",
    "0?[1-9]|1[0-2]|JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC",
    "([0-7]|SUN|MON|TUE|WED|THU|FRI|SAT)(L|#[1-5])?",
)


def add_autoscaler_rules(crd: Json) -> None:
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    fields = spec["properties"]
    require(spec, "self.minReplicas <= self.maxReplicas", "minReplicas must be at most maxReplicas")
    require(
        spec,
        "!has(self.capacityPolicy) || !has(self.demandPolicy)",
        "give capacityPolicy or demandPolicy, not both",
    )
    require(
        spec,
        "!has(self.capacityPolicy) || type(self.capacityPolicy.targetAvailable) == int "
        "|| self.minReplicas > 0",
        "minReplicas must be at least 1 if targetAvailable is a percentage",
    )
    target = fields["scaleTargetRef"]["properties"]
    target["kind"]["enum"] = [target["kind"].pop("const")]
    require(target["apiVersion"], f"self.startsWith('{GROUP}/')", f"its group must be {GROUP}")
    for name in ("targetAvailable", "tolerance"):
        amount = fields["capacityPolicy"]["properties"][name]
        require(amount, _AMOUNT, "it must be a count of 0 or more, or a percentage from 0% to 100%")
    fields["cronPolicies"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    policy = fields["cronPolicies"]["items"]["properties"]
    require(
        policy["schedule"],
        f"self.matches('(?i)^ *{' +'.join(map(_cron_field, _CRON_VALUES))} *$')",
        "it must be a minute, hour, day of the month, month and day of the week, such as 0 9 * * MON-FRI",
    )
    # An unknown zone makes the rule fail with an error that names it.
    require(policy["timeZone"], "timestamp(0).getHours(self) >= 0", "it must be an IANA time zone")


def _cron_field(value: str) -> str:
    item = f"([*?]|({value})(-({value}))?)(/[1-9][0-9]?)?"
    return f"{item}(,{item})*"
