"""A site's errors have two texts: one for the coordinator, and one that stays at the site."""

from wardround_common.errors import WardroundError
from wardround_common.protocol.commands import MAX_FAILURE_LENGTH, Failure, FailureCode


class SiteError(WardroundError):
    """A failure that the site reports to the coordinator.

    Args:
        code: The category, which decides whether a deployment waits or fails.
        message: Sent to the coordinator, so it must not quote the site's files.
        detail: Stays at the site, and may name files and patients.
    """

    def __init__(self, code: FailureCode, message: str, detail: str = "") -> None:
        super().__init__(detail or message)
        self.failure = Failure(code=code, message=message[:MAX_FAILURE_LENGTH])
        self.detail = detail
