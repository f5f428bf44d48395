"""What the API server itself refuses of a PoolAutoscaler."""

from sandfleet.kube import Json
from sandfleet.resources.names import GROUP

_RULES = "x-kubernetes-validations"
_AMOUNT = "type(self) == int ? self >= 0 : self.matches('^(100|[0-9]{1,2})%$')"
_CRON_FIELD = "[0-9A-Za-z*,/#-]+"


def add_autoscaler_rules(crd: Json) -> None:
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    fields = spec["properties"]
    _require(spec, "self.minReplicas <= self.maxReplicas", "minReplicas must be at most maxReplicas")
    _require(
        spec,
        "!has(self.capacityPolicy) || !has(self.demandPolicy)",
        "give capacityPolicy or demandPolicy, not both",
    )
    _require(
        spec,
        "!has(self.capacityPolicy) || type(self.capacityPolicy.targetAvailable) == int "
        "|| self.minReplicas > 0",
        "minReplicas must be at least 1 if targetAvailable is a percentage",
    )
    target = fields["scaleTargetRef"]["properties"]
    target["kind"]["enum"] = [target["kind"].pop("const")]
    _require(target["apiVersion"], f"self.startsWith('{GROUP}/')", f"its group must be {GROUP}")
    for name in ("targetAvailable", "tolerance"):
        amount = fields["capacityPolicy"]["properties"][name]
        _require(amount, _AMOUNT, "it must be a count of 0 or more, or a percentage from 0% to 100%")
    fields["cronPolicies"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    _require(
        fields["cronPolicies"]["items"]["properties"]["schedule"],
        f"self.matches('^ *{_CRON_FIELD}( +{_CRON_FIELD}){{4}} *$')",
        "it must have five cron fields, such as 0 9 * * 1-5",
    )


def _require(schema: Json, rule: str, message: str) -> None:
    schema.setdefault(_RULES, []).append({"rule": rule, "message": message})
