"""Avalanche's LwF or StreamingLDA, scored once at the end. Arguments: DATA TASKS OUT lwf|slda"""

import json
import sys
import time
from pathlib import Path

import torch
import workload
from avalanche.benchmarks import nc_benchmark
from avalanche.training import LwF, StreamingLDA

data, tasks, output_directory, name = sys.argv[1:]
torch.manual_seed(0)
train, test = workload.load_images(data, "train"), workload.load_images(data, "test")
labels = workload.get_task_labels(train, tasks)
benchmark = nc_benchmark(
    train,
    test,
    len(labels),
    task_labels=False,
    fixed_class_order=[label for task in labels for label in task],
)
options = {
    "criterion": torch.nn.CrossEntropyLoss(),
    "train_mb_size": workload.BATCH_SIZE,
    "eval_mb_size": workload.BATCH_SIZE,
}
if name == "lwf":
    model = workload.create_network(len(train.classes))
    optimizer = torch.optim.Adam(model.parameters(), workload.LEARNING_RATE)
    strategy = LwF(
        model=model,
        optimizer=optimizer,
        alpha=1,
        temperature=2,
        train_epochs=workload.EPOCHS,
        **options,
    )
else:
    # StreamingLDA takes one pass. Frozen weights avoid building an unused autograd graph.
    model = workload.create_network(0).requires_grad_(False)
    strategy = StreamingLDA(
        slda_model=model, input_size=model.num_features, num_classes=len(train.classes), **options
    )

seconds = []
for experience in benchmark.train_stream:
    start_time = time.monotonic()
    strategy.train(experience)
    seconds.append(time.monotonic() - start_time)
metrics = strategy.eval(benchmark.test_stream)
accuracies = [value for key, value in metrics.items() if key.startswith("Top1_Acc_Exp/eval")]
workload.write_results(output_directory, accuracies)
if name == "lwf":
    Path(output_directory, "training-seconds.json").write_text(json.dumps(seconds))
