"""One round of FLARE's cyclic recipe, then a score. Arguments: DATA TASKS OUT poc|simulator EPOCHS

FLARE listens on all interfaces and probes an outside address, so this runs only in a network
namespace whose one interface is loopback. speed.py creates it.
"""

import os
import shlex
import socket
import sys
from pathlib import Path

import torch
import workload
from flare_model import Classifier
from nvflare.app_opt.pt.recipes.cyclic import CyclicRecipe
from nvflare.recipe import PocEnv, SimEnv

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("FLARE needs a network namespace with only loopback. Run it from speed.py.")

data, tasks, output_directory, mode, epochs = sys.argv[1:]
sites = [f"site-{n + 1}" for n in range(len(tasks.split("/")))]
class_count = len(workload.load_images(data, "test").classes)
recipe = CyclicRecipe(
    model={"class_path": "flare_model.Classifier", "args": {"class_count": class_count}},
    num_rounds=1,
    min_clients=len(sites),
    train_script=str(Path(__file__).with_name("flare_site.py")),
    train_args=shlex.join([data, tasks, output_directory, epochs]),
    server_config_overrides={"order": sites},
)
if mode == "poc":
    os.environ["NVFLARE_POC_WORKSPACE"] = str(Path(output_directory, "workspace"))
    environment = PocEnv(num_clients=len(sites))
else:
    environment = SimEnv(
        num_clients=len(sites), workspace_root=str(Path(output_directory, "workspace"))
    )
result = recipe.execute(environment).get_result(clean_up=False)

# The cyclic workflow skips a late site, which would shorten the measured time.
if skipped_sites := [
    site for site in sites if not Path(output_directory, f"{site}.visited").exists()
]:
    sys.exit(f"FLARE skipped the sites {skipped_sites}. Run the benchmark again.")
model = Classifier(class_count, pretrained=False).eval()
model.load_state_dict(torch.load(next(Path(result).rglob("FL_global_model.pt")))["model"])
workload.write_results(output_directory, workload.compute_task_accuracies(model, data, tasks))
