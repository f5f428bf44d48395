"""The admission policy that enforces Pod Security's baseline level, but lets the firewall have NET_ADMIN.

Pod Security exempts no single container, so a namespace with the firewall is at its privileged level.
"""

from sandfleet.egress.pod import CONTAINER as FIREWALL
from sandfleet.kube import Json
from sandfleet.resources.installation.removal_policy import bound_policy
from sandfleet.resources.names import BASELINE_LABEL

NAME = "sandfleet-baseline"

_CAPABILITIES = [
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
]
_SYSCTLS = [
    "kernel.shm_rmid_forced",
    *(
        f"net.ipv4.ip_{name}"
        for name in ("local_port_range", "local_reserved_ports", "unprivileged_port_start")
    ),
    "net.ipv4.ping_group_range",
    *(f"net.ipv4.tcp_{name}" for name in ("fin_timeout", "rmem", "syncookies", "wmem")),
    *(f"net.ipv4.tcp_keepalive_{name}" for name in ("intvl", "probes", "time")),
]
_SELINUX_TYPES = ["", "container_t", "container_engine_t", "container_init_t", "container_kvm_t"]
_HANDLERS = ("livenessProbe", "readinessProbe", "startupProbe", "lifecycle.?postStart", "lifecycle.?preStop")
_APPARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"

_VARIABLES = {
    "containers": "object.spec.containers + object.spec.?initContainers.orValue([]) "
    "+ object.spec.?ephemeralContainers.orValue([])",
    "contexts": "(variables.containers + [object.spec])"
    ".filter(each, has(each.securityContext)).map(each, each.securityContext)",
    "annotations": "object.metadata.?annotations.orValue({})",
}


def _in_containers(test: str) -> str:
    return f"variables.containers.all(container, {test})"


def _in_contexts(test: str) -> str:
    return f"variables.contexts.all(context, {test})"


# What is forbidden, and the test that a Pod is without it. No text names the firewall or its capability,
# by which the services tell a refusal of the sidecar from any other.
_CHECKS = {
    **{name: f"!object.spec.?{name}.orValue(false)" for name in ("hostNetwork", "hostPID", "hostIPC")},
    "a hostPath volume": "object.spec.?volumes.orValue([]).all(volume, !has(volume.hostPath))",
    "a hostPort": _in_containers("container.?ports.orValue([]).all(port, port.?hostPort.orValue(0) == 0)"),
    "a host in a probe or a hook": _in_containers(
        " && ".join(
            f"container.?{handler}.?{action}.?host.orValue('') == ''"
            for handler in _HANDLERS
            for action in ("httpGet", "tcpSocket")
        )
    ),
    "a privileged container": _in_contexts("!context.?privileged.orValue(false)"),
    "a hostProcess container": _in_contexts("!context.?windowsOptions.?hostProcess.orValue(false)"),
    "a capability beyond the default ones": _in_containers(
        "container.?securityContext.?capabilities.?add.orValue([]).all(name, "
        f"name in {_CAPABILITIES} || name == 'NET_ADMIN' && container.name == '{FIREWALL}')"
    ),
    "an unmasked /proc": _in_contexts("context.?procMount.orValue('Default') == 'Default'"),
    "an unconfined seccomp profile": _in_contexts(
        "context.?seccompProfile.?type.orValue('') != 'Unconfined'"
    ),
    "an unconfined AppArmor profile": (
        _in_contexts("context.?appArmorProfile.?type.orValue('') != 'Unconfined'")
        + f" && variables.annotations.all(key, !key.startsWith('{_APPARMOR_ANNOTATION}') "
        "|| variables.annotations[key] != 'unconfined')"
    ),
    "a custom SELinux user, role or type": _in_contexts(
        "context.?seLinuxOptions.?user.orValue('') == '' && context.?seLinuxOptions.?role.orValue('') == '' "
        f"&& context.?seLinuxOptions.?type.orValue('') in {_SELINUX_TYPES}"
    ),
    "an unsafe sysctl": _in_contexts(f"context.?sysctls.orValue([]).all(sysctl, sysctl.name in {_SYSCTLS})"),
}


def baseline_policy_objects() -> list[Json]:
    """The policy and its binding."""
    writes = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["pods", "pods/ephemeralcontainers"],
        "operations": ["CREATE", "UPDATE"],
    }
    # A Pod from before the label must still be able to lose its finalizers.
    is_new = "request.operation == 'CREATE' || object.spec != oldObject.spec"
    spec = {
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {BASELINE_LABEL: "baseline"}},
            "resourceRules": [writes],
        },
        "matchConditions": [{"name": "new-spec", "expression": is_new}],
        "variables": [{"name": name, "expression": text} for name, text in _VARIABLES.items()],
        "validations": [
            {
                "expression": test,
                "message": f"the namespace's label {BASELINE_LABEL}=baseline forbids {what}",
                "reason": "Forbidden",
            }
            for what, test in _CHECKS.items()
        ],
    }
    return bound_policy(NAME, spec)
