"""A site's images and everything derived from them, behind one object that handlers share."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.data import layout_checks
from wardround_client.data.catalog import Catalog
from wardround_client.data.class_split import ClassSplit, list_cached_splits
from wardround_client.data.feature_cache import FeatureCache
from wardround_client.data.image_cache import ImageCache
from wardround_client.data.weight_cache import WeightCache
from wardround_client.progress import ProgressReporter
from wardround_client.statistics.class_statistics import FeatureStatistics
from wardround_client.statistics.statistics_store import StatisticsStore, StoredStatistics
from wardround_common.arrays import Floats, Integers
from wardround_common.models.encoder_spec import EncoderRef, EncoderSpec
from wardround_common.protocol.aggregation import StoredClass
from wardround_common.protocol.base import Split
from wardround_common.protocol.inventory import Cohort
from wardround_common.runtime.devices import choose_device

logger = logging.getLogger(__name__)


class ClassFeatures(NamedTuple):
    """A class's rows of a memory-mapped (cases, features) array. None selects all of them."""

    features: Floats
    rows: Integers | None

    def load(self) -> Floats:
        return self.features if self.rows is None else self.features[self.rows]


class SiteData:
    def __init__(self, directory: SiteDirectory) -> None:
        self.directory = directory
        self.config: SiteConfig = directory.read_config()
        self.device = choose_device(self.config.device)
        self.weights = WeightCache(directory.cache / "weights")
        self.images = ImageCache(directory.cache / "images")
        self.features = FeatureCache(
            directory.cache / "features", self.weights, self.images, self.device
        )
        self.statistics_store = StatisticsStore(directory.shelf)
        self._catalog: Catalog | None = None

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None or self._catalog.config != self.config:
            self._catalog = Catalog(self.config, self.directory)
        return self._catalog

    def invalidate_catalog(self) -> None:
        """List the data again on the next use."""
        self._catalog = None

    def prepare_caches(
        self, splits: Sequence[ClassSplit], spec: EncoderSpec, reporter: ProgressReporter
    ) -> None:
        """Decode `splits`, and delete the cached pixels and features of all other images."""
        splits = list_cached_splits(splits)
        reporter.begin(sum(map(len, splits)))
        self.images.decode(splits, spec, reporter.advance)
        self.images.delete_except(splits, spec)
        self.features.delete_except_splits(splits)

    def record_release(self, cohort: Cohort, split: Split, spec: EncoderSpec) -> None:
        floor = self.config.floor if split == "train" else self.config.evaluation_floor
        for part in self.catalog.get_splits(cohort, split):
            layout_checks.check_optional_sequences(part.cases, spec.preprocessing, floor)
        self.catalog.record_release(cohort, split, spec, self.images.hash_pixels)

    def embed_split(
        self, encoder: EncoderRef, cohort: Cohort, split: Split, reporter: ProgressReporter
    ) -> list[Floats]:
        """Return one (cases, features) array for each class of `cohort`."""
        return [group.load() for group in self.embed_rows(encoder, cohort, split, reporter)]

    def embed_rows(
        self, encoder: EncoderRef, cohort: Cohort, split: Split, reporter: ProgressReporter
    ) -> list[ClassFeatures]:
        """Like `embed_split`, without a copy in memory of the cases that classes share."""
        splits = self.catalog.get_splits(cohort, split)
        cached = list_cached_splits(splits)
        # Test images use the float32 of `predict`, so that its results are the reported ones.
        arrays = self.features.get(encoder, cached, reporter, exact=split == "test")
        by_digest = {part.digest: array for part, array in zip(cached, arrays, strict=True)}
        return [ClassFeatures(by_digest[part.cached.digest], part.rows) for part in splits]

    def load_stored_statistics(
        self, key: StoredClass, encoder: EncoderRef, width: int, reporter: ProgressReporter
    ) -> StoredStatistics:
        """Load a class's stored statistics. If there are none, compute them under `encoder`."""
        cohort = (key.class_ref,)
        # Raises unless the images still exist and policy still allows their use.
        self.catalog.get_splits(cohort, "train")
        (validation_split,) = self.catalog.get_splits(cohort, "val")
        validation_mean = None
        if len({case.unit for case in validation_split.cases}) >= self.config.evaluation_floor:
            (features,) = self.embed_split(encoder, cohort, "val", reporter)
            validation_mean = features[:, -width:].mean(axis=0, dtype=np.float64)
        while not (statistics := self.statistics_store.load(key, width, validation_mean)):
            logger.info("Storing the statistics of class %r.", key.class_ref.name)
            (features,) = self.embed_split(encoder, cohort, "train", reporter)
            self.record_release(cohort, "train", encoder.spec)
            self.statistics_store.save(
                key, FeatureStatistics(features[:, -width:]), validation_mean
            )
        return statistics
