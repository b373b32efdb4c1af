"""How a site's time and memory grow with its data.

    python benchmarks/scale.py OUT [--counts 10000 100000] [--backbone NAME] [--image-size PX]

One site trains for one epoch on generated 64 px JPEG files, in process, so the figures cover the
coordinator too. Then a site loads the same data as at start-up, with a cold and a warm cache.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from accuracy import WARDROUND
from PIL import Image
from timing import measure_command

from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.data.catalog import Catalog
from wardround_client.data.image_cache import ImageCache
from wardround_client.readers.case import SPLITS
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.protocol.inventory import ClassRef, ClassRequest

CLASSES = "abcd"


def write_images(directory: Path, count: int, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    for index, label in enumerate(CLASSES):
        (directory / label).mkdir(parents=True)
        for image_index in range(count // len(CLASSES)):
            coarse = Image.fromarray(rng.integers(20 * index, 190, (8, 8, 3), np.uint8))
            coarse.resize((64, 64)).save(directory / label / f"{image_index}.jpg")


def time_data_loading(data: Path, site: SiteDirectory) -> float:
    """Return the seconds taken to list, hash and decode all images."""
    start_time = time.monotonic()
    catalog = Catalog(SiteConfig(name="site", data=data, ignore_patient_ids=True), site)
    cohort = tuple(
        ClassRef(
            name=name,
            index=index,
            manifest=catalog.select_snapshot(ClassRequest(name=name)).manifest,
        )
        for index, name in enumerate(CLASSES)
    )
    splits = [class_split for split in SPLITS for class_split in catalog.get_splits(cohort, split)]
    spec = EncoderSpec(backbone="any", image_size=64, mean=(0, 0, 0), std=(1, 1, 1), widths=(1,))
    ImageCache(site.cache / "images").decode(splits, spec, lambda _: None)
    return time.monotonic() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new output directory")
    parser.add_argument("--counts", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--backbone", default="test_resnet")
    parser.add_argument("--image-size", type=int, default=64)
    arguments = parser.parse_args()
    print("| Images | Run, s | GB | Cold load, s | Warm load, s |")
    for count in arguments.counts:
        directory = arguments.out.absolute() / str(count)
        write_images(directory / "data", count)
        options = f"--sites 1 --random-weights --epochs 1 --image-size {arguments.image_size}"
        options += f" --backbone {arguments.backbone} --in-process"
        paths = [directory / "data", "--out", directory / "run"]
        seconds, gigabytes = measure_command([*WARDROUND, "simulate", *paths, *options.split()])
        cold_seconds, warm_seconds = (
            time_data_loading(directory / "data", SiteDirectory(directory / "site"))
            for _ in range(2)
        )
        print(
            f"| {count:,} | {seconds:.0f} | {gigabytes:.1f} |",
            f"{cold_seconds:.1f} | {warm_seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
