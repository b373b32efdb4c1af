"""Baseline: the encoder is frozen, and only the head is fitted."""

from wardround_client.learning import Method
from wardround_common.records import Record

METHOD = Method(settings=Record, learner=None, gate=False)
