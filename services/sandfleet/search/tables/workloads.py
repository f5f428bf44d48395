"""The columns of the kinds that run Pods."""

from sandfleet.kube import Json
from sandfleet.search.tables.ages import moment, span
from sandfleet.search.tables.column import (
    AGE,
    NAME,
    NONE,
    UNSET,
    WIDE,
    Column,
    at,
    count,
    is_terminating,
    labels,
    listed,
    ratio,
    since,
    size,
    text,
    true_conditions,
)

_REQUIREMENTS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}
# The first that holds is a Job's status.
_JOB_STATES = ("Complete", "Failed", "Terminating", "Suspended", "FailureTarget", "SuccessCriteriaMet")


def _containers(spec: str = "spec") -> tuple[Column, Column]:
    def column(name: str, field: str) -> Column:
        path = f"{spec}.template.spec.containers"
        return Column(name, lambda obj, _: ",".join(each.get(field, "") for each in at(obj, path)), WIDE)

    return column("Containers", "name"), column("Images", "image")


def _selector(spec: str = "spec") -> Column:
    def read(obj: Json, _: float) -> str:
        selector = at(obj, f"{spec}.selector", {})
        terms = [(key, f"{key}={value}") for key, value in at(selector, "matchLabels", {}).items()]
        for term in at(selector, "matchExpressions", []):
            key, values = term["key"], ",".join(sorted(at(term, "values", [])))
            terms.append((key, _REQUIREMENTS[term["operator"]].format(key=key, values=values)))
        return listed(written for _, written in sorted(terms, key=lambda term: term[0]))

    return Column("Selector", read, WIDE)


def _job_status(job: Json, _: float) -> str:
    holding = true_conditions(job) | ({"Terminating"} if is_terminating(job) else set())
    return next((state for state in _JOB_STATES if state in holding), "Running")


def _completions(job: Json, _: float) -> str | None:
    done, wanted = at(job, "status.succeeded", 0), at(job, "spec.completions")
    if wanted is not None:
        return ratio(done, wanted)
    # Without a number of completions, the first pod to succeed completes the Job.
    progress, parallelism = ratio(done, 1), at(job, "spec.parallelism", 1)
    return f"{progress} of {parallelism}" if progress and parallelism > 1 else progress


def _job_duration(job: Json, now: float) -> str:
    start, end = at(job, "status.startTime"), at(job, "status.completionTime")
    return span((moment(end) if end else now) - moment(start)) if start else ""


def _suspend(cron_job: Json, _: float) -> str:
    return {True: "True", False: "False", None: UNSET}[at(cron_job, "spec.suspend")]


_READY = Column("Ready", lambda obj, _: ratio(at(obj, "status.readyReplicas", 0), at(obj, "spec.replicas")))

DEPLOYMENT = (
    NAME,
    _READY,
    count("Up-to-date", "status.updatedReplicas"),
    count("Available", "status.availableReplicas"),
    AGE,
    *_containers(),
    _selector(),
)
REPLICA_SET = (
    NAME,
    count("Desired", "spec.replicas"),
    count("Current", "status.replicas"),
    count("Ready", "status.readyReplicas"),
    AGE,
    *_containers(),
    _selector(),
)
STATEFUL_SET = (NAME, _READY, AGE, *_containers())
DAEMON_SET = (
    NAME,
    count("Desired", "status.desiredNumberScheduled"),
    count("Current", "status.currentNumberScheduled"),
    count("Ready", "status.numberReady"),
    count("Up-to-date", "status.updatedNumberScheduled"),
    count("Available", "status.numberAvailable"),
    labels("Node Selector", "spec.template.spec.nodeSelector"),
    AGE,
    *_containers(),
    _selector(),
)
JOB = (
    NAME,
    Column("Status", _job_status),
    Column("Completions", _completions),
    Column("Duration", _job_duration),
    AGE,
    *_containers(),
    _selector(),
)
CRON_JOB = (
    NAME,
    text("Schedule", "spec.schedule"),
    text("Timezone", "spec.timeZone", NONE),
    Column("Suspend", _suspend),
    size("Active", "status.active"),
    since("Last Schedule", "status.lastScheduleTime", NONE),
    AGE,
    *_containers("spec.jobTemplate.spec"),
    _selector("spec.jobTemplate.spec"),
)
