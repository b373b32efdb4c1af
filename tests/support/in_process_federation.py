"""A deployment whose sites are called directly, without Flower."""

from PIL import Image

from support.samples import TINY, RecordingCallback, make_image, make_plan_keys, write_classes
from wardround.simulation.in_process_transport import start_in_process_sites
from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.privacy.peers import PeerStore
from wardround_common.plan import make_plan
from wardround_server.cancellation import CancellationToken
from wardround_server.reporting.status_tracker import StatusTracker
from wardround_server.storage.ledger import Ledger
from wardround_server.workflow.coordinator import run_plan

NORTH, SOUTH = ("north", "ab"), ("south", "bc")


class RunWaitingError(Exception):
    """The run started to wait for a site."""


class InProcessFederation:
    """The sites north and south, each with 30 training images of the classes a, b, c and d."""

    def __init__(self, root):
        self.root, self.ledger, self.sites = root, Ledger(root), {}
        self.approves_peers = True
        for name in ("north", "south"):
            self.add_site(name)

    def add_site(self, name):
        counts = {"train": 30, "val": 6, "test": 6}
        write_classes(self.get_data_path(name), "abcd", counts, seed=len(self.sites))
        self.sites[name] = SiteDirectory(self.root / name)
        self.configure(name)

    def get_data_path(self, name):
        return self.root / f"{name}-data"

    def configure(self, name, **settings):
        data = self.get_data_path(name)
        config = SiteConfig(name=name, data=data, **{"ignore_patient_ids": True, **settings})
        self.sites[name].write_config(config)

    def add_images(self, label, count, site="north"):
        for index in range(count):
            path = self.get_data_path(site) / "train" / label / f"new-{index}.png"
            Image.fromarray(make_image(label, "new", index)).save(path)

    def remove_images(self, label, count, site="north", split="train"):
        for path in sorted((self.get_data_path(site) / split / label).iterdir())[:count]:
            path.unlink()

    def run(self, *tasks, retired=(), **keys):
        """Run or resume the plan. Raises RunWaitingError instead of waiting for a site."""
        self.callback = RecordingCallback()
        for site in self.sites.values() if self.approves_peers else ():
            PeerStore(site).clear()
        plan = make_plan(make_plan_keys(*tasks, **{**TINY, **keys}))
        with (
            StatusTracker(self.ledger, self.callback) as tracker,
            start_in_process_sites(self.sites) as transport,
        ):
            return run_plan(
                plan,
                self.ledger,
                transport,
                tracker,
                is_deployment=True,
                retired=retired,
                cancellation=CancellationToken(self._raise_if_waiting),
            )

    @property
    def training_counts(self):
        return self.ledger.read_tasks()[-1].knowledge.counts.tolist()

    def has_event(self, text):
        return any(text in event for event in self.callback.events)

    def _raise_if_waiting(self):
        if events := [event for event in self.callback.events if event.startswith("Waiting")]:
            raise RunWaitingError(events[0])
