"""The SuperNode state that blocks its main loop and the worker, driven as Flower drives it."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from flwr.app import Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supernode.nodestate import InMemoryNodeState, NodeStateFactory, nodestate_factory
from flwr.supernode.servicer.runtime import runtime_handlers

from wardround_client.transport import node_state


@pytest.fixture
def state(monkeypatch):
    monkeypatch.setattr(nodestate_factory, "InMemoryNodeState", InMemoryNodeState)  # For the undo.
    node_state.install_blocking_state()
    return NodeStateFactory(ObjectStoreFactory()).state()


def acquire_task(state):
    request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    return runtime_handlers.acquire_task(request, state)


def store_message(state, message_id, reply_to=""):
    metadata = Metadata(1, message_id, 1, 2, reply_to, "", 0.0, 60.0, "query")
    state.store_message(message := make_message(metadata, RecordDict()))
    return message


def start_download(state, message_id):
    task_id = state.create_task(TaskType.CLIENT_APP, run_id=1)
    store_message(state, message_id)
    return task_id


def test_worker_blocks_until_download_ends_and_main_loop_until_task_ends(state, monkeypatch):
    monkeypatch.setattr(node_state, "_ACQUIRE_TIMEOUT_S", 30)
    monkeypatch.setattr(node_state, "_UPLOAD_TIMEOUT_S", 30)
    with ThreadPoolExecutor(2) as pool:
        for message_id in "ab":
            task_id = start_download(state, message_id)
            acquisition = pool.submit(acquire_task, state)
            assert not wait([acquisition], 0.1).done
            replies = pool.submit(state.get_messages_legacy, is_reply=True)
            assert acquisition.result(10).task.task_id == task_id
            reply = store_message(state, f"reply to {message_id}", reply_to=message_id)
            assert not wait([replies], 0.1).done
            state.finish_task(task_id, SubStatus.FAILED, "")
            assert replies.result(10) == [reply]


def test_reply_of_unfinished_task_is_returned_before_reply_timeout(state):
    start_download(state, "a")
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(state.get_messages_legacy, is_reply=True)
        reply = store_message(state, "b", reply_to="a")
        assert replies.result(10) == [reply]


def test_failed_download_gives_worker_no_task(state, monkeypatch):
    monkeypatch.setattr(node_state, "_ACQUIRE_TIMEOUT_S", 0.01)
    monkeypatch.setattr(node_state, "_REPLY_TIMEOUT_S", 0.01)
    state.finish_task(start_download(state, "a"), SubStatus.FAILED, "")
    task_id = start_download(state, "b")
    assert not acquire_task(state).token
    state.get_messages_legacy(is_reply=True)
    assert acquire_task(state).task.task_id == task_id
