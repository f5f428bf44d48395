"""`sandfleet doctor`."""

from collections import Counter

import typer

from sandfleet.cli.observe.doctor.findings import Finding, Verdict
from sandfleet.cli.observe.doctor.runner import CheckRunner
from sandfleet.cli.shared.hub import HubContext, Kubeconfig, SystemNamespace
from sandfleet.cli.shared.options import NatsUrl, Output
from sandfleet.cli.shared.output import Format, print_json, print_table, printable
from sandfleet.cli.shared.running import run
from sandfleet.resources.names import SYSTEM_NAMESPACE

app = typer.Typer()


@app.command()
def doctor(
    kubeconfig: Kubeconfig = None,
    context: HubContext = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Check Kubernetes, NATS and the services, and say how to mend what is wrong."""
    findings = run(CheckRunner(system_namespace).run(kubeconfig, context, nats_url), output)
    healthy = all(finding.verdict is not Verdict.FAILED for finding in findings)
    if output is Format.JSON:
        print_json({"healthy": healthy, "checks": [finding.plain() for finding in findings]})
    else:
        _print_findings(findings)
    raise typer.Exit(0 if healthy else 1)


def _print_findings(findings: list[Finding]) -> None:
    print_table([("CHECK", "VERDICT", "FOUND"), *((f.check, f.verdict, f.found) for f in findings)])
    checks_by_advice: dict[str, list[str]] = {}
    for finding in findings:
        if finding.advice:
            checks_by_advice.setdefault(finding.advice, []).append(finding.check)
    for advice, checks in checks_by_advice.items():
        typer.echo(f"\n{printable(', '.join(dict.fromkeys(checks)))}:\n  {printable(advice)}")
    counts = Counter(finding.verdict for finding in findings)
    typer.echo("\n" + ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]))
