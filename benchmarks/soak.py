"""Resident memory of Flower's processes against the number of messages exchanged.

python benchmarks/soak.py OUT [MESSAGES]
"""

import argparse
import threading
import time
from pathlib import Path

import psutil

from wardround.simulation.flower_transport import start_flower_sites
from wardround_client.config import SiteConfig, SiteDirectory
from wardround_common.protocol.commands import Command, GetJobStatus, pack_message
from wardround_server.storage.ledger import Ledger


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new output directory")
    parser.add_argument("messages", type=int, nargs="?", default=1000)
    arguments = parser.parse_args()
    output_directory, message_count = arguments.out, arguments.messages
    site = SiteDirectory(output_directory.absolute() / "site")
    site.create()
    site.write_config(SiteConfig(name="site", data=output_directory))
    payload = pack_message(Command(action=GetJobStatus(job="0" * 64)))
    print("| Messages | s each | MB: coordinator, SuperLink, sites' parent, SuperNode, worker |")
    with start_flower_sites(Ledger(output_directory), {"site": site}) as transport:
        for sent_count in range(message_count // 5, message_count + 1, message_count // 5):
            start_time = time.monotonic()
            for _ in range(message_count // 5):
                transport.exchange("site", payload, threading.Event())
            seconds_per_message = (time.monotonic() - start_time) / (message_count // 5)
            processes = sorted(
                [psutil.Process(), *psutil.Process().children(True)], key=lambda p: p.pid
            )
            sizes = ", ".join(f"{process.memory_info().rss / 1e6:.1f}" for process in processes)
            print(f"| {sent_count} | {seconds_per_message:.2f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
