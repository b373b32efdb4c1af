"""A SuperNode state on which its main loop and the worker block, where both would poll.

Polling costs an idle site 4% of a core, and delays each reply by up to a second.
"""

import threading
from collections.abc import Sequence
from typing import Any

from flwr.app import Message
from flwr.common.constant import Status
from flwr.proto.task_pb2 import Task
from flwr.supercore.object_store import ObjectStore
from flwr.supernode.nodestate import InMemoryNodeState, nodestate_factory

from wardround_common.protocol.commands import MAX_WAIT_S

# Below the 3 s for which an exiting SuperNode waits for open requests.
_ACQUIRE_TIMEOUT_S = 2.5
_REPLY_TIMEOUT_S = MAX_WAIT_S + 5
# The main loop forwards a larger reply while the worker is still uploading it.
_UPLOAD_TIMEOUT_S = 1


class BlockingNodeState(InMemoryNodeState):
    """The main loop stores a message's header, downloads its content, then queries for replies."""

    def __init__(self, object_store: ObjectStore) -> None:
        super().__init__(object_store)
        self._is_downloading = False
        self._downloaded_messages = threading.Semaphore(0)
        self._reply_stored, self._task_finished = threading.Event(), threading.Event()

    def store_message(self, message: Message) -> str | None:
        message_id = super().store_message(message)
        if message.metadata.reply_to_message_id:
            self._reply_stored.set()
        else:
            self._is_downloading = True
            self._reply_stored.clear()
            self._task_finished.clear()
        return message_id

    def get_tasks(self, *, statuses: Sequence[str] | None = None, **filters: Any) -> Sequence[Task]:
        """A query for pending tasks is the worker's. It blocks until a message is complete."""
        if statuses == [Status.PENDING] and not self._downloaded_messages.acquire(
            timeout=_ACQUIRE_TIMEOUT_S
        ):
            return []
        return super().get_tasks(statuses=statuses, **filters)

    def finish_task(self, task_id: int, sub_status: str, details: str) -> bool:
        is_finished = super().finish_task(task_id, sub_status, details)
        self._task_finished.set()
        return is_finished

    def get_messages_legacy(
        self, *, is_reply: bool | None = None, **filters: Any
    ) -> Sequence[Message]:
        """A query for replies is the main loop's. It blocks until the worker has replied."""
        if is_reply:
            if self._is_downloading:
                self._is_downloading = False
                self._downloaded_messages.release()
            if self._reply_stored.wait(_REPLY_TIMEOUT_S):
                self._task_finished.wait(_UPLOAD_TIMEOUT_S)
        return super().get_messages_legacy(is_reply=is_reply, **filters)


def install_blocking_state() -> None:
    """Make this process's SuperNode use BlockingNodeState. Flower has no option for its class."""
    vars(nodestate_factory)[InMemoryNodeState.__name__] = BlockingNodeState
