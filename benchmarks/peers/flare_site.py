"""What FLARE runs at site-N: plain fine-tuning on task N. Arguments: DATA TASKS OUT EPOCHS"""

import sys
from pathlib import Path

import nvflare.client as flare
import torch
import workload
from flare_model import Classifier

data, tasks, output_directory, epochs = sys.argv[1:]
flare.init()
site, train = flare.get_site_name(), workload.load_images(data, "train")
labels = workload.get_task_labels(train, tasks)[int(site.removeprefix("site-")) - 1]
loader = workload.create_loader(train, labels, shuffle=True)
model = Classifier(len(train.classes), pretrained=False)
while flare.is_running():
    model.load_state_dict(flare.receive().params)
    optimizer = torch.optim.Adam(model.parameters(), workload.LEARNING_RATE)
    for _ in range(int(epochs)):
        for images, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), targets).backward()
            optimizer.step()
    Path(output_directory, f"{site}.visited").touch()
    flare.send(flare.FLModel(params=model.state_dict()))
