"""What the API server itself refuses of our sandbox kinds, whatever field validation a client asks for."""

from collections.abc import Mapping

from sandfleet.kube import Json
from sandfleet.messages.network import MAX_HEADER_VALUE_CHARS
from sandfleet.messages.placeholders import NAMED, SEALED
from sandfleet.resources.names import SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.resources.sandboxes.confinement import POD_FIELDS
from sandfleet.resources.sandboxes.firewall import NO_DEFAULT_HEADERS
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME

_RULES = "x-kubernetes-validations"
# For each field of a spec, a CEL test of the values that we honour, and what is said of any other.
_SUPPORTED = {
    "persistentContents": (
        "self.all(each, each in ['memory', 'filesystem'])",
        "a pause keeps memory and filesystem, and nothing else",
    ),
    "runtimes": (
        f"self.all(r, has(r.name) && r.name == '{AGENT_RUNTIME}')",
        f"Sandfleet supports no runtime but {AGENT_RUNTIME}",
    ),
    "pauseStrategy": ("!has(self.type) || self.type == 'Stop'", "Sandfleet supports no type but Stop"),
    "templateRef": (
        f"!has(self.apiVersion) || self.apiVersion == '{SANDBOX_TEMPLATES.api_version}'",
        f"its apiVersion must be {SANDBOX_TEMPLATES.api_version}",
    ),
}
# A claim reads its defaults from its pool alone.
_IN_TEMPLATES = {"persistentContents": ("size(self) == 0", "set it on the SandboxSet or the Sandbox")}
_UNSUPPORTED = ("upgradePolicy", "lifecycle")
_MISPLACED = "it belongs under spec.template.spec of a SandboxSet, SandboxTemplate or Sandbox"
# A sandbox would be open if one of these were dropped.
_CLOSING_FIELDS = {"allowInternetAccess": "boolean", "denyOut": "array"}


def require(schema: Json, rule: str, message: str) -> None:
    schema.setdefault(_RULES, []).append({"rule": rule, "message": message})


def add_template_rules(crd: Json) -> None:
    """Adds the validation rules to the CRD of a kind that holds a pod template."""
    root = _root(crd)
    spec = root["properties"]["spec"]
    fields = spec["properties"]
    is_template = crd["spec"]["names"]["plural"] == SANDBOX_TEMPLATES.plural
    for name, (test, message) in (_SUPPORTED | (_IN_TEMPLATES if is_template else {})).items():
        if name in fields:
            fields[name][_RULES] = [
                _rule(f"{test} || oldSelf.hasValue() && self == oldSelf.value()", message)
            ]
    for name in fields.keys() & _UNSUPPORTED:
        fields[name][_RULES] = [_refusal("Sandfleet does not support it")]
    if "owner" in fields:
        # Its stock may hold that owner's files.
        test = "!has(oldSelf.owner) || has(self.owner) && self.owner == oldSelf.owner"
        spec[_RULES] = [
            {"rule": test, "fieldPath": ".owner", "message": "owner cannot be changed or removed"}
        ]
    _add_firewall_rules(spec, is_sandbox=crd["spec"]["names"]["plural"] == SANDBOXES.plural)
    for level in (root, spec, fields["template"]):
        _refuse_pod_fields(level)


def _add_firewall_rules(spec: Json, *, is_sandbox: bool) -> None:
    """They catch the likely mistakes. Whoever reads the defaults checks the rest."""
    defaults = spec["properties"]["firewall"]["properties"]["defaults"]
    advice = "default rules belong under spec.firewall.defaults"
    _refuse_misplaced(spec, _CLOSING_FIELDS | {"network": "object"}, advice)
    defaults[_RULES] = [{"rule": "!has(self.rules) || size(self.rules) == 0", "message": NO_DEFAULT_HEADERS}]
    for name, what in (("denyOut", "an address or a range"), ("dnsServers", "an address")):
        defaults["properties"][name]["items"] |= {
            "maxLength": 100,
            _RULES: [{"rule": "!self.matches('[g-zG-Z*]')", "message": f"it must be {what}, and no domain"}],
        }
    if is_sandbox:
        # The pod keeper copies it from a SandboxTemplate.
        test = "has(self.firewall) ? has(oldSelf.firewall) || has(self.templateRef) : !has(oldSelf.firewall)"
        message = "a Sandbox cannot gain or lose its firewall: create another"
        spec.setdefault(_RULES, []).append({"rule": test, "fieldPath": ".firewall", "message": message})


def add_claim_rules(crd: Json) -> None:
    spec = _root(crd)["properties"]["spec"]
    advice = "A SandboxClaim runs once: delete it and create it again"
    spec[_RULES] = _unchangeable(spec, advice, but="ttlAfterCompleted")
    spec[_RULES].append(
        {
            "rule": "has(self.templateName) || has(self.template) || has(self.snapshot)",
            "message": "give templateName or snapshot, or template for a built template",
        }
    )
    _refuse_pod_fields(spec)
    _refuse_misplaced(spec, _CLOSING_FIELDS, "it belongs under spec.network")
    _refuse_literal_headers(spec["properties"]["network"])


def _refuse_literal_headers(network: Json) -> None:
    """The rule is on the map, since the API server would quote a text that it refuses."""
    host_rule = network["properties"]["rules"]["additionalProperties"]["items"]
    headers = host_rule["properties"]["transform"]["properties"]["headers"]
    headers["additionalProperties"]["maxLength"] = MAX_HEADER_VALUE_CHARS  # Or the rule's cost has no bound.
    has_placeholder = " || ".join(f"self[name].contains('${{{each}')" for each in (NAMED, SEALED))
    headers[_RULES] = [
        {
            "rule": f"self.all(name, self[name] == '' || {has_placeholder})",
            "message": "a value without a placeholder would be stored in the clear. Store it with "
            "`sandfleet secrets create NAME --owner ns-NAMESPACE`, and write ${e2b.secrets.NAME}",
        }
    ]


def add_checkpoint_rules(crd: Json) -> None:
    spec = _root(crd)["properties"]["spec"]
    spec[_RULES] = [
        *_unchangeable(spec, "A Checkpoint is taken once: create another", but="ttlAfterFinished"),
        {
            "rule": "has(self.sandboxName) || has(self.podName) || has(self.sandboxId)",
            "message": "name the source with sandboxName, podName or sandboxId",
        },
        {
            "rule": "!has(self.sandboxName) || !has(self.podName) || self.sandboxName == self.podName",
            "message": "podName and sandboxName name different sandboxes",
        },
    ]
    spec["properties"]["keepRunning"][_RULES] = [
        {"rule": "self", "message": "Sandfleet does not support false: release the sandbox afterwards"}
    ]
    spec["properties"]["persistentContents"][_RULES] = [
        {
            "rule": "self.all(each, each == 'filesystem')",
            "message": "Sandfleet saves only filesystem, and neither memory nor podInfo",
        }
    ]


def add_build_rules(template: Json, build: Json) -> None:
    _root(template)["properties"]["spec"][_RULES] = [
        {"rule": "self == oldSelf", "message": "a Template's owner and name cannot be changed"}
    ]
    spec = _root(build)["properties"]["spec"]
    advice = "cannot be changed. A TemplateBuild runs once: create another"
    for name in ("owner", "template", "cpuCount", "memoryMB", "recipe"):
        spec["properties"][name][_RULES] = [{"rule": "self == oldSelf", "message": f"{name} {advice}"}]
    spec[_RULES] = [{"rule": "has(self.recipe) || !has(oldSelf.recipe)", "message": f"recipe {advice}"}]
    spec["properties"]["recipe"][_RULES].append(
        {"rule": "has(self.fromImage) != has(self.fromTemplate)", "message": "give fromImage or fromTemplate"}
    )
    _refuse_pod_fields(spec)


def _unchangeable(spec: Json, advice: str, *, but: str) -> list[Json]:
    return [
        {
            "rule": f"has(self.{name}) ? has(oldSelf.{name}) && self.{name} == oldSelf.{name} "
            f": !has(oldSelf.{name})",
            "fieldPath": f".{name}",
            "message": f"{name} cannot be changed. {advice}",
        }
        for name in spec["properties"]
        if name != but
    ]


def _root(crd: Json) -> Json:
    root: Json = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    return root


def _refuse_pod_fields(level: Json) -> None:
    _refuse_misplaced(level, POD_FIELDS, _MISPLACED)


def _refuse_misplaced(level: Json, fields: Mapping[str, str], advice: str) -> None:
    """A field that the schema does not name is dropped before any rule sees it."""
    for name, type_ in fields.items():
        level.setdefault("properties", {})[name] = {
            "type": type_,
            "description": f"Refused here: {advice}.",
            # Nothing of a stored template may be pruned, or its revision would change.
            "nullable": True,
            **({"x-kubernetes-preserve-unknown-fields": True} if type_ == "object" else {}),
            **({"items": {"type": "string"}} if type_ == "array" else {}),
            _RULES: [_refusal(advice)],
        }


def _refusal(message: str) -> Json:
    """An object that was stored with the field must stay writable, or it could not be scaled or released."""
    return _rule("oldSelf.hasValue()", message)


def _rule(rule: str, message: str) -> Json:
    return {"rule": rule, "optionalOldSelf": True, "message": message}
