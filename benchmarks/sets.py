"""The data sets' standard tasks, and the variants of them that the benchmarks use.

DATA_ROOT holds NAME/{train,val,test}/CLASS/FILE and NAME/labels.csv for each set.
"""

import csv
import random
from pathlib import Path

TASKS = {
    "oct": "normal,cnv/dme/drusen",
    "colon": "tumor,stroma,complex/lympho,debris,mucosa/adipose,empty",
    "blood": "basophil,eosinophil/erythroblast,immature-granulocyte/"
    "lymphocyte,monocyte/neutrophil,platelet",
    "cifar10": "airplane,automobile,bird,cat/deer,dog,frog/horse,ship,truck",
}


def sample_dataset(
    source: Path, output_directory: Path, per_class: int, rare_class: str | None = None
) -> Path:
    """Link at most `per_class` training images per class, and 5% of that for `rare_class`."""
    if not output_directory.exists():
        for directory in sorted((source / "train").iterdir()):
            files = sorted(directory.iterdir())
            random.Random(0).shuffle(files)
            (output_directory / "train" / directory.name).mkdir(parents=True)
            for file in files[: per_class // 20 if directory.name == rare_class else per_class]:
                (output_directory / "train" / directory.name / file.name).symlink_to(
                    file.absolute()
                )
        for split in ("val", "test"):
            (output_directory / split).symlink_to((source / split).absolute())
    return output_directory


def partition_by_slide(source: Path, output_directory: Path, site_count: int = 3) -> Path:
    """Write a labels.csv whose `site` column assigns whole slides, and test images evenly.

    A site keeps a class only if it has at least 20 training images of it.
    """
    if output_directory.exists():
        return output_directory
    with (source / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    slides = sorted({row["slide"] for row in rows if row["split"] == "train"})
    sites = {slide: f"site-{n % site_count + 1}" for n, slide in enumerate(slides)}
    site_labels = [(sites[r["slide"]], r["label"]) for r in rows if r["split"] == "train"]
    sites_by_label = {
        label: [
            site for site in sorted(set(sites.values())) if site_labels.count((site, label)) >= 20
        ]
        for label in {row["label"] for row in rows}
    }
    output_directory.mkdir(parents=True)
    for split in ("train", "val", "test"):
        (output_directory / split).symlink_to((source / split).absolute())
    with (output_directory / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "site"])
        for index, row in enumerate(rows):
            choices = sites_by_label[row["label"]]
            site = sites.get(row["slide"], choices[index % len(choices)])
            if site in choices:
                writer.writerow([row["path"], row["label"], row["split"], site])
    return output_directory
