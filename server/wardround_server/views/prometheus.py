"""Run status and scores in the Prometheus text format."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from wardround_server.reporting.results import Results
from wardround_server.reporting.status import State, Status

_SCORE_NAMES = ("average_accuracy", "balanced_accuracy", "auroc", "forgetting", "calibration_error")


def render_metrics(status: Status, results: Results | None) -> bytes:
    registry = CollectorRegistry()

    def create_gauge(name: str, description: str, *labels: str) -> Gauge:
        return Gauge(name, description, labels, namespace="wardround", registry=registry)

    state_gauge = create_gauge("state", "1 for the run's current state, otherwise 0.", "state")
    for state in get_args(State):
        state_gauge.labels(state).set(state == status.state)
    create_gauge("tasks_done", "Committed tasks.").set(status.tasks_done)
    create_gauge("tasks_planned", "Tasks in the plan.").set(status.tasks_planned)
    is_unhealthy = create_gauge(
        "site_in_trouble", "1 if the site's state is waiting, lost or failed.", "site"
    )
    last_contact = create_gauge(
        "site_last_contact_timestamp_seconds", "Unix time of the site's last request.", "site"
    )
    transferred_bytes = Counter(
        "wardround_site_bytes", "Payload bytes.", ["site", "direction"], registry=registry
    )
    for name, site in status.sites.items():
        is_unhealthy.labels(name).set(site.state in ("waiting", "lost", "failed"))
        transferred_bytes.labels(name, "to_site").inc(site.bytes_to)
        transferred_bytes.labels(name, "from_site").inc(site.bytes_from)
        if site.last_contact:
            last_contact.labels(name).set(site.last_contact)
    for name in _SCORE_NAMES:
        if results and (score := getattr(results, name)) is not None:
            create_gauge(name, "Score of the latest model on test images.").set(score)
    return generate_latest(registry)
