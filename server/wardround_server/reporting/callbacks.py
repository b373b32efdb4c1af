"""Callbacks through which a run reports to its user."""

from wardround_common.protocol.commands import Progress


class RunCallback:
    """Base class whose methods do nothing. They may be called from several threads."""

    def on_event(self, text: str) -> None:
        """Called with a message for the event log, such as a committed task or a warning."""

    def on_step(self, text: str) -> None:
        """Called with the description of a step when it starts."""

    def on_progress(self, site: str, progress: Progress) -> None:
        """Called with the number of images that `site` has processed in the current step."""
