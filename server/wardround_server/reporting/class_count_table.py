"""The table of `coordinator inventory`, as stored in the ledger."""

from wardround_common.protocol.class_counts import CountReply
from wardround_common.records import Record
from wardround_server.storage.ledger import Ledger

_LEGEND = (
    "Training / test patients (images, where patients are unknown). Each site rounds its counts "
    "down to a multiple of its floor. <10 means fewer than 10, or none."
)


class SiteCountRow(Record):
    reply: CountReply | None = None
    problem: str | None = None
    """Why the site has not replied. None, without a reply, while it is counting."""


class ClassCountTable(Record):
    nonce: str
    time: float
    classes: tuple[str, ...]
    sites: dict[str, SiteCountRow]

    @property
    def legend(self) -> str:
        return _LEGEND

    def format_rows(self) -> list[list[str]]:
        """Return a row for each class: its name, then one cell for each site."""
        return [
            [name, *(_format_cell(row.reply, index) for row in self.sites.values())]
            for index, name in enumerate(self.classes)
        ]

    def list_problems(self) -> list[str]:
        default = "It is still counting, or finishing another job first."
        return [
            f"Site {site} has not replied. {row.problem or default}"
            for site, row in self.sites.items()
            if not row.reply
        ]


def read_class_count_table(ledger: Ledger) -> ClassCountTable | None:
    text = ledger.get_note("class-counts")
    return ClassCountTable.model_validate_json(text) if text else None


def _format_cell(reply: CountReply | None, index: int) -> str:
    if not reply:
        return "?"
    counts = reply.classes[index]
    return " / ".join(str(count or f"<{reply.step}") for count in (counts.train, counts.test))
