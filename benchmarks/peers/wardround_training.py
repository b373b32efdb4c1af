"""wardround's side of the throughput row, with each training job timed.

Arguments: DATA TASKS OUT PLAN. It runs in wardround's environment, not the peers'.
"""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path

import wardround
from wardround_server.reporting.callbacks import RunCallback


class StepTimer(RunCallback):
    def __init__(self) -> None:
        self.starts: list[tuple[str, float]] = []

    def on_step(self, text: str) -> None:
        self.starts.append((text, time.monotonic()))


data, tasks, out, plan = sys.argv[1:]
classes, timer = [task.split(",") for task in tasks.split("/")], StepTimer()
wardround.simulate(
    data, tasks=classes, plan=plan, evaluate="last", in_process=True, out=out, callback=timer
)
seconds = [
    end - start for (text, start), (_, end) in pairwise(timer.starts) if "training at" in text
]
if len(seconds) != len(classes):
    sys.exit(f"Expected {len(classes)} training steps, one per task, got {len(seconds)}.")
Path(out, "training-seconds.json").write_text(json.dumps(seconds))
