"""The one interface through which the coordinator sums values over sites."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np

from wardround_common.arrays import Floats
from wardround_common.errors import TransportError, format_list
from wardround_common.io.hashing import hash_bytes
from wardround_common.protocol.aggregation import (
    AggregationRequest,
    MaskedReply,
    Round,
    Scope,
    SiteIdentity,
    count_words,
    decode_fixed_point,
)
from wardround_common.protocol.messages import Request
from wardround_server.transport.site_client import InvalidReplyError, SiteClient

# Sites are called in batches whose replies fit this size, which bounds the memory used.
_MAX_BATCH_BYTES = 2**28

ReplyT = TypeVar("ReplyT", bound=MaskedReply)


class InvalidSumError(TransportError):
    """A sum failed validation. Masks hide which of the sites is at fault."""

    def __init__(self, sites: Mapping[str, object], problem: str) -> None:
        super().__init__(
            f"The sum of the replies from {format_list(list(sites))} was discarded: {problem}. "
            "Check their installations, then run the same command again."
        )


@dataclass(frozen=True)
class Aggregator:
    sites: SiteClient
    identities: Mapping[str, SiteIdentity]
    task_number: int

    def create_round(self, scopes: Mapping[str, Scope]) -> Round:
        """Describe a round among the sites in `scopes`. Equal inputs give an equal round."""
        return Round(
            task=self.task_number,
            participants={site: self.identities[site] for site in scopes},
            scope_digests={site: hash_bytes(scope.encode()) for site, scope in scopes.items()},
        )

    def sum_replies(
        self, request: AggregationRequest, scopes: Mapping[str, Scope], reply_type: type[ReplyT]
    ) -> tuple[dict[str, Floats], dict[str, ReplyT]]:
        """Send `request` to each site with its scope.

        Returns:
            The sums of the arrays in the request's layout, and each reply's unmasked fields.
        """
        layout, names = request.get_layout(), list(scopes)
        total, replies = np.zeros(count_words(layout), np.uint64), {}
        batch_size = max(1, _MAX_BATCH_BYTES // total.nbytes)
        for start in range(0, len(names), batch_size):
            requests = {
                site: cast(Request, request.model_copy(update={"scope": scopes[site]}))
                for site in names[start : start + batch_size]
            }
            for site, reply in self.sites.call_all(requests, reply_type).items():
                if (reply.masked.dtype, reply.masked.shape) != (total.dtype, total.shape):
                    found = f"{reply.masked.dtype} of shape {reply.masked.shape}"
                    raise InvalidReplyError(site, f"{found} instead of {len(total)} masked words")
                total += reply.masked
                replies[site] = reply.model_copy(update={"masked": np.zeros(0, np.uint64)})
        try:
            return decode_fixed_point(total, layout), replies
        except ValueError as error:
            raise InvalidSumError(scopes, str(error)) from error
