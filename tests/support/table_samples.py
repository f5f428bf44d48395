"""Objects in the states that tables tell apart, all of which an API server accepts."""

from sandfleet.kube import Resource
from sandfleet.kube.resource import EVENTS, LEASES, NODES, PODS, SECRETS, VOLUME_CLAIMS

LONG_AGO, LATER = "2020-01-01T00:00:00Z", "2020-01-01T03:25:00Z"
MICRO_TIME = "2015-01-01T00:00:00.000000Z"
HELD = {"finalizers": ["example.com/held"]}
"""A sample with this metadata is to be deleted, and then stays terminating."""

RUNNING = {"state": {"running": {}}, "ready": True, "started": True}
RESTARTED = {"restartCount": 3, "lastState": {"terminated": {"exitCode": 1, "finishedAt": LONG_AGO}}}


def waiting(reason):
    return {"state": {"waiting": {"reason": reason}}}


def ended(code, **fields):
    return {"state": {"terminated": {"exitCode": code, **fields}}}


def holding(*types):
    return [{"type": type_, "status": "True"} for type_ in types]


def pod(*main, init=(), sidecar=None, spec=None, metadata=None, **status):
    """With one container for each of the statuses given."""
    groups = {
        "containers": {f"main-{index}": state for index, state in enumerate(main or [{}])},
        "initContainers": ({"sidecar": sidecar} if sidecar else {})
        | {f"init-{index}": state for index, state in enumerate(init)},
    }
    spec = {"schedulerName": "nobody", **(spec or {})}
    for field, states in groups.items():
        spec[field] = [
            {"name": name, "image": "example:1"} | ({"restartPolicy": "Always"} if name == "sidecar" else {})
            for name in states
        ]
        status[f"{field[:-1]}Statuses"] = [{"name": name, **state} for name, state in states.items() if state]
    return PODS, {"metadata": metadata or {}, "spec": spec, "status": status}


def template(**spec):
    containers = [{"name": "app", "image": "app:1"}, {"name": "log", "image": "log:2"}]
    spec = {"containers": containers, "schedulerName": "nobody", **spec}
    return {"metadata": {"labels": {"app": "web", "tier": "a"}}, "spec": spec}


def workload(plural, status, pod_spec=None, **spec):
    expressions = [
        {"key": "tier", "operator": "In", "values": ["b", "a"]},
        {"key": "zone", "operator": "NotIn", "values": ["c"]},
        {"key": "absent", "operator": "DoesNotExist"},
    ]
    selector = {"matchLabels": {"app": "web"}, "matchExpressions": expressions}
    spec = {"selector": selector, "template": template(**pod_spec or {}), **spec}
    return Resource("apps", "v1", plural), {"spec": spec, "status": status}


def job(status, metadata=None, **spec):
    spec = {"template": template(restartPolicy="Never"), "managedBy": "example.com/nobody", **spec}
    return Resource("batch", "v1", "jobs"), {"metadata": metadata or {}, "spec": spec, "status": status}


def cron_job(status, **spec):
    job_template = {"spec": {"template": template(restartPolicy="Never")}}
    spec = {"schedule": "0 0 29 2 *", "jobTemplate": job_template, **spec}
    return Resource("batch", "v1", "cronjobs"), {"spec": spec, "status": status}


def service(status=None, **spec):
    return Resource("", "v1", "services"), {"spec": spec, "status": status or {}}


def ingress(*hosts, status=None, **spec):
    spec = {"defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}, **spec}
    spec["rules"] = [{"host": host} for host in hosts]
    return Resource("networking.k8s.io", "v1", "ingresses"), {"spec": spec, "status": status or {}}


def volume_claim(status, metadata=None, **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, **spec}
    return VOLUME_CLAIMS, {"metadata": metadata or {}, "spec": spec, "status": status}


def volume(**spec):
    spec = {"capacity": {"storage": "2Gi"}, "csi": {"driver": "example.com", "volumeHandle": "a"}, **spec}
    return Resource("", "v1", "persistentvolumes"), {"spec": {"storageClassName": "unused", **spec}}


def event(**fields):
    return EVENTS, {"type": "Warning", "reason": "Odd", "message": " it happened\n", **fields}


PORTS = [{"name": "a", "port": 80}, {"name": "b", "port": 53, "protocol": "UDP"}]
BALANCED = {"loadBalancer": {"ingress": [{"hostname": "lb.example.com"}, {"ip": "192.0.2.1"}]}}
REPLICAS = {"replicas": 3, "readyReplicas": 2, "availableReplicas": 1}
COMPLETED = ended(0, reason="Completed")

SAMPLES = [
    pod(),
    pod(spec={"schedulingGates": [{"name": "example.com/gate"}]}),
    pod(RUNNING, RUNNING | RESTARTED, phase="Running", podIP="192.0.2.7"),
    pod(RUNNING, waiting("CrashLoopBackOff") | RESTARTED, waiting("ErrImagePull"), phase="Running"),
    pod(COMPLETED, phase="Succeeded"),
    pod(COMPLETED, RUNNING, phase="Running"),
    pod(COMPLETED, RUNNING, phase="Running", conditions=holding("Ready")),
    pod(COMPLETED, ended(1, reason="Error"), phase="Failed"),
    pod(COMPLETED, ended(1, reason="Error"), RUNNING, phase="Running"),
    pod(ended(137, signal=9)),
    pod(ended(2)),
    pod(phase="Failed", reason="Evicted", nominatedNodeName="next"),
    pod(waiting("PodInitializing"), init=[COMPLETED | RESTARTED, RUNNING, waiting("PodInitializing")]),
    pod(init=[waiting("PodInitializing")]),
    pod(init=[waiting("ImagePullBackOff")]),
    pod(init=[ended(3)]),
    pod(RUNNING, init=[COMPLETED | RESTARTED], sidecar=RUNNING | {"restartCount": 1}, phase="Running"),
    pod(RUNNING, sidecar=waiting("CrashLoopBackOff") | RESTARTED, conditions=holding("Initialized")),
    pod(spec={"readinessGates": [{"conditionType": "a"}, {"conditionType": "b"}]}, conditions=holding("b")),
    pod(RUNNING, metadata=HELD, phase="Running"),
    pod(RUNNING, metadata=HELD, phase="Running", reason="NodeLost"),
    pod(COMPLETED, metadata=HELD, phase="Succeeded"),
    workload("deployments", REPLICAS | {"updatedReplicas": 3}, replicas=2, paused=True),
    workload("replicasets", REPLICAS, replicas=0),
    workload("statefulsets", REPLICAS, replicas=0),
    workload("daemonsets", {"numberReady": 2}, {"nodeSelector": {"no-such": "node", "disk": "ssd"}}),
    job({}, parallelism=3),
    job({"startTime": LONG_AGO, "succeeded": 2}, completions=5),
    job({"conditions": holding("Suspended")}, suspend=True),
    job({"startTime": LONG_AGO, "conditions": holding("FailureTarget")}),
    job({"startTime": LONG_AGO, "conditions": holding("FailureTarget", "Failed")}),
    job(
        {"startTime": LONG_AGO, "completionTime": LATER, "succeeded": 1}
        | {"conditions": holding("SuccessCriteriaMet", "Complete")}
    ),
    job({}, HELD),
    cron_job({}),
    cron_job({"lastScheduleTime": LONG_AGO, "active": [{"name": "a"}]}, suspend=True, timeZone="Etc/UTC"),
    service(ports=PORTS, selector={"tier": "a", "app": "web"}),
    service(clusterIP="None"),
    service(type="NodePort", ports=PORTS, externalIPs=["192.0.2.9"]),
    service(type="LoadBalancer", ports=PORTS),
    service(BALANCED, type="LoadBalancer", ports=PORTS, externalIPs=["192.0.2.9"]),
    service(type="ExternalName", externalName="db.example.com"),
    ingress(),
    ingress("a.example", "", "b.example", "c.example", status=BALANCED, tls=[{}], ingressClassName="edge"),
    ingress("a.example", "", "b.example", "c.example", "d.example"),
    (Resource("", "v1", "configmaps"), {"data": {"a": "1", "b": "2"}, "binaryData": {"c": "AA=="}}),
    (SECRETS, {"type": "example.com/key", "stringData": {"a": "1"}}),
    (Resource("", "v1", "serviceaccounts"), {"secrets": [{"name": "a"}]}),
    (LEASES, {"spec": {"holderIdentity": "someone"}}),
    (LEASES, {}),
    (NODES, {"spec": {"unschedulable": True}}),
    (
        NODES,
        {
            "metadata": {"labels": {"node-role.kubernetes.io/edge": "", "kubernetes.io/role": "batch"}},
            "spec": {"unschedulable": True},
            "status": {
                "conditions": [{"type": "Ready", "status": "False"}],
                "addresses": [{"type": "ExternalIP", "address": "192.0.2.3"}],
                "nodeInfo": {"kubeletVersion": "v1.30.0", "osImage": "Linux", "kernelVersion": "6.1"},
            },
        },
    ),
    volume_claim({}, storageClassName="absent"),
    volume_claim({}, HELD | {"annotations": {"volume.beta.kubernetes.io/storage-class": "old"}}),
    volume_claim({}, volumeName="absent", volumeMode="Block"),
    volume_claim({"capacity": {"storage": "2Gi"}, "accessModes": ["ReadWriteOncePod"]}, volumeName="absent"),
    volume(accessModes=["ReadWriteMany", "ReadWriteOnce"]),
    volume(accessModes=["ReadOnlyMany"], claimRef={"namespace": "absent", "name": "data"}),
    (
        Resource("storage.k8s.io", "v1", "storageclasses"),
        {"provisioner": "example.com/disk", "allowVolumeExpansion": True, "reclaimPolicy": "Retain"},
    ),
    event(involvedObject={"kind": "Pod"}),
    event(
        involvedObject={"kind": "Pod", "name": "web", "fieldPath": "spec.containers{app}"},
        source={"component": "kubelet", "host": "node-1"},
        firstTimestamp="2010-01-01T00:00:00Z",
        lastTimestamp=LONG_AGO,
        count=4,
    ),
    event(
        involvedObject={"kind": "Job", "name": "nightly"},
        eventTime=MICRO_TIME,
        series={"count": 7, "lastObservedTime": "2021-01-01T00:00:00.000000Z"},
        action="Run",
        reportingComponent="example.com/runner",
        reportingInstance="runner-1",
    ),
]
