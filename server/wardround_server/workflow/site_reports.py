"""Have each site write its own report, and collect its comparison with its local baseline."""

from collections.abc import Mapping

from wardround_common.plan_options import POOLED
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.quality_control import SiteReportReply, SiteReportRequest
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.local_baseline import BaselineComparison
from wardround_server.storage.schema import Settings, Setup, SiteCounts
from wardround_server.transport.site_client import InvalidReplyError, SiteClient
from wardround_server.workflow.validation import ValidatedModel


def has_site_reports(settings: Settings) -> bool:
    """A pooled run has no site with only its own data, and a report needs one label a case."""
    return settings.method != POOLED and settings.task_type == "single-label"


def get_baseline_cohorts(inventory: DataInventory, setup: Setup) -> dict[str, Cohort]:
    """Return the training images of each site that fits a local baseline."""
    # Without refresh, a site must not read the training images of a finished task again.
    if not (setup.settings.refresh and has_site_reports(setup.settings)):
        return {}
    cohorts = inventory.get_training_cohorts(setup.tasks)
    return {site: cohort for site, cohort in cohorts.items() if len(cohort) > 1}


def request_site_reports(
    sites: SiteClient,
    inventory: DataInventory,
    setup: Setup,
    model: ValidatedModel,
    test_counts: Mapping[str, SiteCounts],
) -> dict[str, BaselineComparison]:
    """Return the comparisons of the plan's final `model`, for the sites that have one."""
    classes = inventory.plan.list_classes(len(setup.tasks))
    training = get_baseline_cohorts(inventory, setup)
    requests = {
        site: SiteReportRequest(
            task=len(setup.tasks),
            encoder=model.encoder,
            head=model.head,
            cohort=cohort,
            class_names=tuple(classes),
            baseline_encoder=setup.start,
            training=training.get(site, ()),
            return_accuracies=site in test_counts and not test_counts[site].suppressed,
        )
        for site, cohort in inventory.get_cohorts(setup.tasks).items()
    }
    comparisons = {}
    for site, reply in sites.call_all(requests, SiteReportReply).items():
        if not (scores := reply.scores):
            continue
        if not set(scores.classes) <= {class_ref.index for class_ref in requests[site].training}:
            raise InvalidReplyError(site, "a baseline of classes that it did not train on")
        comparisons[site] = BaselineComparison(
            **scores.model_dump(exclude={"classes"}),
            classes=tuple(classes[index] for index in scores.classes),
            outcome=scores.outcome,
        )
    return comparisons
