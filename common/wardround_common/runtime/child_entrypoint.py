"""Run `module:function` with the remaining arguments, and exit when the parent process does.

The parent holds the write end of our stdin pipe, which the kernel closes on any kind of exit.
"""

import gc
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exclude the objects created within the block from garbage collection.

    Collections are then fast and frequent, and do not dirty pages shared by forked processes.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _kill_group_on_parent_exit() -> None:
    os.read(0, 1)
    # This process leads its own process group, which contains only its descendants.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_kill_group_on_parent_exit, daemon=True).start()
    del sys.argv[0]
    with freeze_imports():
        target = pkgutil.resolve_name(sys.argv[0])
    target()
