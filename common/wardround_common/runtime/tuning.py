"""Garbage collector and huge page settings. This module does not import torch."""

import gc
import os


def tune_main_process() -> None:
    """Apply the process-wide settings of a command. Call this before torch is imported."""
    # Huge pages for torch's large tensors make CPU training about 10% faster.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch creates a million objects, which the default threshold rescans repeatedly.
    gc.set_threshold(50_000)


def collect_message_garbage() -> None:
    """Free the chunks of a transferred message, which httpx leaves in reference cycles."""
    gc.collect(1)


def collect_training_garbage() -> None:
    """Free a finished learner's tensors, which may be held in reference cycles."""
    gc.collect()
