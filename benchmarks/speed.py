"""wardround and its peers on the same workload, run alternately, as a Markdown table of ratios.

    python benchmarks/speed.py DATA_ROOT OUT --peers PYTHON [ROW ...] [--repeats N] [--only SIDE]

PYTHON is the interpreter of an environment with peers/requirements.txt. The workload is blood, with
600 training images per class, four tasks, pretrained ResNet-18, 64 px, batch 64 and 2 epochs per
task. OUT/NAME.json stores a program's latest measurements, so the side that --only skips is still
in the table. Figures are medians, and a ratio above 1 favours wardround.
The first run of each compiles bytecode. FLARE needs `unshare`, `ip` and user namespaces.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

import tomli_w
from accuracy import WARDROUND
from huggingface_hub import constants, hf_hub_download
from sets import TASKS, sample_dataset
from timing import measure_command

SCRIPT_DIRECTORY = Path(__file__).absolute().parent
BLOOD, BACKBONE, EPOCHS = TASKS["blood"], "resnet18.tv_in1k", 2
PER_CLASS, PREDICTION_COUNT = 600, 10_000
PLAN = {"backbone": BACKBONE, "pretrained": True, "image_size": 64, "epochs": EPOCHS}
UNAUGMENTED = {"settings": {"batch_size": 64, "augment": False}}

# Each row's programs: wardround's, then the peers.
ROWS = {
    "federation": (["finetune"], ["flare-poc", "flare-simulator"]),
    "no-training": (["frozen"], ["flare-poc-idle", "flare-simulator-idle"]),
    "distillation": (["lwf", "mutual-distillation"], ["avalanche-lwf"]),
    "usable-model": (["frozen-in-process"], ["avalanche-slda"]),
    "generative-kd": (["generative-kd"], ["pytorch-generative-kd"]),
    "predict": (["predict", "predict-fast"], ["timm-predict"]),
}

# The PID namespace keeps FLARE's daemons in the measured process tree, and kills them with it.
# The shell stays as its first process to reap them, or FLARE would wait on their zombies.
ISOLATION_COMMAND = [
    *["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"],
    *["bash", "-c", 'ip link set lo up && "$@"; exit $?', "isolated"],
]


@dataclass(frozen=True)
class SpeedBenchmark:
    source: Path
    out: Path
    peers: Path | None

    @property
    def data(self) -> Path:
        return sample_dataset(self.source, self.out / "blood", PER_CLASS)

    def build_command(self, name: str, run_directory: Path) -> list[str | Path]:
        """Return the command for `name`. Preparing its inputs is not timed."""
        workload = [self.data, BLOOD, run_directory]
        match name.split("-"):
            case ["finetune"]:
                return self.build_simulate_command(run_directory, {"method": name, **UNAUGMENTED})
            case ["frozen"]:
                return self.build_simulate_command(run_directory, {"method": "frozen"})
            case ["frozen", "in", "process"]:
                return self.build_simulate_command(
                    run_directory, {"method": "frozen"}, "--in-process"
                )
            case ["generative", "kd"]:
                paper = tomllib.loads(
                    (SCRIPT_DIRECTORY.parent / "plans/generative-kd-paper.toml").read_text()
                )
                return self.build_simulate_command(run_directory, paper, "--in-process")
            case ["lwf"] | ["mutual", "distillation"]:
                plan = write_plan(run_directory, {"method": name, **UNAUGMENTED})
                script = SCRIPT_DIRECTORY / "peers/wardround_training.py"
                return [sys.executable, script, *workload, plan]
            case ["predict", *fast]:
                inputs = [self.ensure_model(), self.ensure_prediction_inputs()]
                output = ["--out", run_directory / "predictions.csv"]
                return [*WARDROUND, "predict", *inputs, *output, *(f"--{word}" for word in fast)]
            case ["flare", mode, *idle]:
                epochs = str(0 if idle else EPOCHS)
                prefix = self.build_isolation_prefix(run_directory)
                return [*prefix, *self.build_peer_command("flare_cyclic"), *workload, mode, epochs]
            case ["avalanche", strategy]:
                return [*self.build_peer_command("avalanche_strategies"), *workload, strategy]
            case ["pytorch", "generative", "kd"]:
                return [*self.build_peer_command("generative_kd"), *workload]
            case ["timm", "predict"]:
                class_count = str(len(BLOOD.replace("/", ",").split(",")))
                arguments = [self.ensure_prediction_inputs(), class_count, run_directory]
                return [*self.build_peer_command("timm_predict"), *arguments]
        raise ValueError(name)

    def build_simulate_command(
        self, run_directory: Path, plan: dict, *options: str
    ) -> list[str | Path]:
        plan_path = write_plan(run_directory, plan)
        workload = [self.data, "--tasks", BLOOD, "--plan", plan_path, "--out", run_directory]
        return [*WARDROUND, "simulate", *workload, "--evaluate", "last", *options]

    def build_peer_command(self, script: str) -> list[str | Path]:
        return [self.peers, SCRIPT_DIRECTORY / "peers" / f"{script}.py"]

    def build_isolation_prefix(self, run_directory: Path) -> list[str]:
        if subprocess.run([*ISOLATION_COMMAND, "true"]).returncode:
            sys.exit("`unshare` cannot create FLARE's network namespace. Enable user namespaces.")
        variables = {
            "HOME": run_directory,
            "TMPDIR": run_directory,
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,  # Its default depends on HOME.
            "PATH": f"{self.peers.parent}:{os.environ['PATH']}",  # FLARE's scripts call python3.
        }
        return [*ISOLATION_COMMAND, "env", *(f"{key}={value}" for key, value in variables.items())]

    def ensure_model(self) -> Path:
        file = self.out / "runs/frozen-in-process/model.safetensors"
        if not file.exists():
            self.run_trial("frozen-in-process")
        return file

    def ensure_prediction_inputs(self) -> Path:
        directory = self.out / "files"
        if not directory.exists():
            directory.mkdir()
            for index, file in enumerate(sorted(self.source.glob("train/*/*"))[:PREDICTION_COUNT]):
                shutil.copyfile(file, directory / f"{index:05}{file.suffix}")
        return directory

    def run_trial(self, name: str) -> dict[str, float]:
        run_directory = self.out / "runs" / name
        shutil.rmtree(run_directory, ignore_errors=True)  # Or wardround would resume.
        run_directory.mkdir(parents=True)
        command = self.build_command(name, run_directory)
        with run_directory.with_suffix(".log").open("w") as log:
            seconds, gigabytes = measure_command(command, stdout=log, stderr=log, cwd=run_directory)
        measurements = {"seconds": seconds, "gigabytes": gigabytes}
        if (file := run_directory / "results.json").exists():
            measurements["accuracy"] = 100 * json.loads(file.read_text())["average_accuracy"]
        if (file := run_directory / "training-seconds.json").exists():
            # The first task has no teacher.
            classes = [label for task in BLOOD.split("/")[1:] for label in task.split(",")]
            count = sum(len(list((self.data / "train" / label).iterdir())) for label in classes)
            measurements["images_per_s"] = EPOCHS * count / sum(json.loads(file.read_text())[1:])
        return measurements

    def read_medians(self, name: str) -> dict[str, float]:
        file = self.out / f"{name}.json"
        trials = json.loads(file.read_text()) if file.exists() else [{}]
        return {key: median(trial[key] for trial in trials) for key in trials[0]}


def write_plan(run_directory: Path, plan: dict) -> Path:
    file = run_directory.with_suffix(".toml")
    file.write_text(tomli_w.dumps(plan | PLAN))
    return file


def format_cells(product_side: dict[str, float], peer_side: dict[str, float]) -> list[str]:
    def format_pair(key: str, digits: int) -> str:
        values = [
            f"{side[key]:.{digits}f}" if key in side else "-" for side in (product_side, peer_side)
        ]
        return " / ".join(values) if key in product_side | peer_side else ""

    def format_ratio(key: str, numerator: dict[str, float], denominator: dict[str, float]) -> str:
        return (
            f"{numerator[key] / denominator[key]:.2f}"
            if key in numerator and denominator.get(key)
            else ""
        )

    return [
        format_pair("seconds", 1),
        format_pair("images_per_s", 0),
        format_ratio("images_per_s", product_side, peer_side)
        or format_ratio("seconds", peer_side, product_side),
        format_pair("gigabytes", 2),
        format_ratio("gigabytes", peer_side, product_side),
        format_pair("accuracy", 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_ROOT")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--peers", type=Path, metavar="PYTHON")
    parser.add_argument("--repeats", type=int, default=1, metavar="N", help="0 only prints")
    parser.add_argument("--only", choices=["product", "peer"])
    arguments = parser.parse_intermixed_args()
    rows, only = arguments.rows or list(ROWS), arguments.only
    if unknown := [row for row in rows if row not in ROWS]:
        parser.error(f"unknown rows {unknown}, expected any of {list(ROWS)}")
    if arguments.repeats and only != "product" and not arguments.peers:
        parser.error("--peers is needed to run the peers")
    # Not resolved: an environment's python is a link to one outside it.
    peers = arguments.peers and arguments.peers.absolute()
    benchmark = SpeedBenchmark(arguments.data.absolute() / "blood", arguments.out.absolute(), peers)
    hf_hub_download(f"timm/{BACKBONE}", "model.safetensors")
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every start would compile its imports.

    for row in rows:
        product_side, peer_side = ROWS[row]
        names = {"product": product_side, "peer": peer_side, None: peer_side + product_side}[only]
        trials = {name: [] for name in names}
        for _, name in product(range(arguments.repeats), names):
            trials[name].append(benchmark.run_trial(name))
            (benchmark.out / f"{name}.json").write_text(json.dumps(trials[name], indent=2))
            print(f"{name}: {trials[name][-1]['seconds']:.1f} s", file=sys.stderr)

    print("| Row | wardround / peer | s | Images/s | Speed ratio | GB | Memory ratio | A_K |")
    print("|---" * 8 + "|")
    for row in rows:
        for product_side, peer_side in product(*ROWS[row]):
            measurements = format_cells(
                benchmark.read_medians(product_side), benchmark.read_medians(peer_side)
            )
            print("|", " | ".join([row, f"{product_side} / {peer_side}", *measurements]), "|")


if __name__ == "__main__":
    main()
