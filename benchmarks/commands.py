"""Wall time of each command, on a small and a large input.

    python benchmarks/commands.py OUT [--counts 200 10000]

Each count is a number of generated 64 px JPEG files at one site, for ResNet-18 and one epoch. With
the last count, the commands that read a ledger are given a ledger of 50 sites and 50 tasks.
"""

import argparse
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import tomli_w
from accuracy import WARDROUND
from dashboard import fill_ledger
from scale import CLASSES, write_images

from wardround_common.runtime.processes import LOOPBACK, find_free_ports

PLAN = {"backbone": "resnet18", "pretrained": False, "image_size": 64, "epochs": 1}
NO_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def time_commands(directory: Path, ledger: str) -> dict[str, float]:
    seconds = {}
    address, dashboard_address = (f"{LOOPBACK}:{port}" for port in find_free_ports(2))
    tasks = [{"site": "north", "classes": list(CLASSES)}]
    (directory / "plan.toml").write_text(tomli_w.dumps({**PLAN, "task": tasks}))

    def time_command(name: str, arguments: str = "") -> None:
        start_time, command = time.monotonic(), [*WARDROUND, *f"{name} {arguments}".split()]
        subprocess.run(command, cwd=directory, check=True, **NO_OUTPUT)
        seconds[name] = time.monotonic() - start_time

    @contextmanager
    def start_server(name: str, arguments: str, expected_text: str) -> Iterator[None]:
        """Start a long-running command, and time it until the dashboard shows `expected_text`."""
        start_time, command = time.monotonic(), [*WARDROUND, *f"{name} {arguments}".split()]
        with subprocess.Popen(command, cwd=directory, **NO_OUTPUT) as process:
            try:
                while expected_text not in fetch_page_text(dashboard_address):
                    if process.poll() is not None:
                        raise subprocess.CalledProcessError(process.returncode, command)
                    time.sleep(0.2)
                seconds[name] = time.monotonic() - start_time
                yield
            finally:
                process.terminate()

    time_command("--help")
    time_command("simulate", "data --plan plan.toml --out run")
    time_command("benchmark", "data --plan plan.toml --method frozen --seeds 1 --out trials")
    time_command("predict", "run/model.safetensors data --out predictions.csv")
    time_command("evaluate", "run/model.safetensors data")
    time_command("export", "run/model.safetensors --out model.onnx")
    time_command("compare", f"{ledger} run")
    time_command("coordinator status", ledger)
    time_command("coordinator log", ledger)
    with start_server("dashboard", f"{ledger} --dashboard {dashboard_address}", "finished"):
        pass
    time_command("coordinator init", f"study --address {address}")
    time_command("coordinator invite", "study north --out invitation")
    start = f"study --plan plan.toml --stay --dashboard {dashboard_address}"
    with start_server("coordinator start", start, "Waiting for north"):
        time_command("site join", "invitation site --data data --ignore-patient-ids")
        time_command("site check", "site")
        with start_server("site start", "site", "Every task in the plan is done"):
            time_command("health", "site")
            for verb in ("pause", "resume"):
                time_command(f"site {verb}", "site")
        time_command("coordinator backup", "study --out backup.tar")
        time_command("site leave", "site --yes")
    time_command("coordinator restore", "backup.tar restored")
    for verb in ("pause", "resume", "cancel", "renew"):
        time_command(f"coordinator {verb}", "restored")
    for verb in ("revoke", "retire"):
        time_command(f"coordinator {verb}", "restored north")
    return seconds


def fetch_page_text(address: str) -> str:
    try:
        return httpx.get(f"http://{address}", trust_env=False).text
    except httpx.TransportError:
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new output directory")
    parser.add_argument("--counts", nargs="+", type=int, default=[200, 10_000])
    arguments = parser.parse_args()
    fill_ledger(large_ledger := arguments.out.absolute() / "ledger")
    columns = []
    for count in arguments.counts:
        write_images((directory := arguments.out / str(count)) / "data", count)
        (directory / "large").symlink_to(large_ledger)
        columns.append(
            time_commands(directory, "large" if count == arguments.counts[-1] else "run")
        )
    print("| Command |", " | ".join(f"{count:,} images" for count in arguments.counts), "|")
    for name in columns[0]:
        print(f"| `{name}` |", " | ".join(f"{column[name]:.2f}" for column in columns), "|")


if __name__ == "__main__":
    main()
