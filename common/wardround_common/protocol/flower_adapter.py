"""The use of Flower's Runtime API that the coordinator and the site worker share.

Both acquire tasks themselves, in place of a SuperExec. That relies on Flower's internals, so its
version is pinned.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ssl import SSLContext

import httpx
from flwr.app import ConfigRecord, RecordDict
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

CHUNK_BYTES = 4 * 2**20
TRANSFER_ERRORS = (ObjectPullError, ObjectPushError)


class TaskSource:
    """The Runtime API of a SuperLink or SuperNode, authenticated as its SuperExec."""

    def __init__(self, url: str, secret: bytes, verify: SSLContext | bool) -> None:
        self._url, self._verify = url, verify
        authentication = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._client = RuntimeHttpClient(url, interceptors=[authentication], verify=verify)

    def acquire_task(self, task_type: TaskType) -> str:
        """Return the token of a pending task, or an empty string if there is none."""
        request = AcquireTaskRequest(supported_task_types=[task_type])
        return str(self._client.AcquireTask(request).token)

    @contextmanager
    def open_task(self, token: str) -> Iterator[RuntimeHttpClient]:
        """Yield a client for the task that `token` grants."""
        interceptors = [RuntimeTokenHttpInterceptor(token)]
        with RuntimeHttpClient(self._url, interceptors=interceptors, verify=self._verify) as client:
            yield client

    def close(self) -> None:
        self._client.close()


@contextmanager
def send_heartbeats(client: RuntimeHttpClient) -> Iterator[None]:
    """Keep the client's task alive within the block. A failed heartbeat is retried."""

    def send_heartbeat() -> bool:
        try:
            return bool(client.SendTaskHeartbeat(SendTaskHeartbeatRequest()).success)
        except httpx.HTTPError:
            return False

    sender = HeartbeatSender(send_heartbeat)
    sender.start()
    try:
        yield
    finally:
        sender.stop()


def split_payload(payload: bytes) -> RecordDict:
    """Split `payload` into records of `CHUNK_BYTES`, each of which fits in one HTTP request."""
    offsets = range(0, len(payload), CHUNK_BYTES)
    return RecordDict(
        {
            str(index): ConfigRecord({"bytes": payload[offset : offset + CHUNK_BYTES]})
            for index, offset in enumerate(offsets)
        }
    )


def join_payload(content: RecordDict) -> bytes:
    """Invert `split_payload`. Malformed records give a payload that `unpack_message` rejects."""
    records = content.config_records
    names = (str(index) for index in range(len(records)))
    chunks = (records[name].get("bytes") for name in names if name in records)
    return b"".join(chunk for chunk in chunks if isinstance(chunk, bytes))
