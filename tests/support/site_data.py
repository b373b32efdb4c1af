"""A site with one class, whose data a test edits between releases."""

import numpy as np
from PIL import Image, PngImagePlugin

from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.data.catalog import Catalog
from wardround_client.data.image_cache import ImageCache
from wardround_client.readers.case import SPLITS
from wardround_common.io.hashing import derive_seed
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.protocol.inventory import ClassRef, ClassRequest

SPEC = EncoderSpec(backbone="any", image_size=32, mean=(0, 0, 0), std=(1, 1, 1), widths=(1,))


class EditableSite:
    """Each scan has an index, which determines its pixels and names its file."""

    def __init__(self, root, has_splits=True, **settings):
        self.data, self.directory = root / "data", SiteDirectory(root / "site")
        self.data.mkdir()
        self.directory.create()
        self.directory.write_config(SiteConfig(name="north", data=self.data, **settings))
        self.has_splits = has_splits
        self.rows, self.true_patients, self.manifests = {}, {}, []
        self.export_count = 0

    def get_path(self, index):
        return self.data / f"scan-{index}.png"

    def add(self, count, split="train", patient=None):
        indices = range(len(self.true_patients), len(self.true_patients) + count)
        for index in indices:
            self.true_patients[index] = patient or f"MRN{index}X"
            self.rows[index] = (self.true_patients[index], split)
        self.export(indices)
        return list(indices)

    def export(self, indices, is_lossy=False, has_new_ids=False):
        """Write the scans with new metadata."""
        self.export_count += 1
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("export", str(self.export_count))
        for index in indices:
            pixels = np.random.default_rng(derive_seed(index)).integers(0, 255, (32, 32), np.uint8)
            if is_lossy:
                pixels[0] = self.export_count
            Image.fromarray(pixels).save(self.get_path(index), pnginfo=metadata)
            if has_new_ids:
                patient, split = self.rows[index]
                self.rows[index] = (f"{patient}-{self.export_count}", split)
        self.write_sheet()

    def remove(self, indices):
        for index in indices:
            del self.rows[index]
            self.get_path(index).unlink()
        self.write_sheet()

    def write_sheet(self):
        rows = [("path", "label", "patient", "split")]
        rows += [(self.get_path(index).name, "a", *row) for index, row in self.rows.items()]
        lines = [",".join(row if self.has_splits else row[:3]) for row in rows]
        (self.data / "labels.csv").write_text("\n".join(lines))

    def select(self, renew=True, reports_history=True):
        """Take an inventory as a restarted site would."""
        self.catalog = Catalog(self.directory.read_config(), self.directory)
        history = self.manifests if reports_history else []
        pinned = history[-1] if history else None
        request = ClassRequest(name="a", pinned=pinned, history=history, renew=renew)
        return self.catalog.select_snapshot(request)

    def release(self, inventory, split="train", spec=SPEC):
        """Return the indices of the released scans."""
        cohort = (ClassRef(name="a", index=0, manifest=inventory.manifest),)
        hash_pixels = ImageCache(self.directory.cache / "images").hash_pixels
        (released,) = self.catalog.record_release(cohort, split, spec, hash_pixels)
        return {int(case.path.rpartition("-")[2].removesuffix(".png")) for case in released.cases}

    def run_task(self, renew=True):
        """Take an inventory, and release every split that the site permits."""
        inventory = self.select(renew)
        splits = SPLITS[1:] if inventory.withheld else SPLITS
        self.released = {split: self.release(inventory, split) for split in splits}
        if renew and not inventory.withheld:
            self.manifests.append(inventory.manifest)
        return inventory


def make_trained_site(root, **settings):
    """Scans 0 to 29 are train, 30 to 37 val and 38 to 45 test, each of a different patient."""
    site = EditableSite(root, **settings)
    for split, count in {"train": 30, "val": 8, "test": 8}.items():
        site.add(count, split)
    site.run_task()
    return site
