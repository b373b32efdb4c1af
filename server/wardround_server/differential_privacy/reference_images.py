"""Procedural images, which give a feature standardization at no cost to any privacy budget."""

import numpy as np
import torch

from wardround_common.arrays import Floats
from wardround_common.encoder import Encoder, Pixels
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.models.head import compute_scale
from wardround_common.protocol.differential_privacy import FeatureScaler

IMAGE_COUNT = 200


def fit_scaler(spec: EncoderSpec, weights: bytes) -> FeatureScaler:
    """Standardize the features of IMAGE_COUNT images, and whiten by their correlation plus I."""
    encoder = Encoder.load(spec, weights, torch.device("cpu")).prepare_for_inference()
    # Sites reuse stored releases for an encoder, so these images must never change.
    generator = np.random.default_rng(0)
    images = (generate_image(spec.image_size, generator)[None] for _ in range(IMAGE_COUNT))
    features = np.concatenate(list(encoder.iter_case_features(images))).astype(np.float64)
    centre, scale = features.mean(axis=0), compute_scale(features.var(axis=0))
    _, singular_values, basis = np.linalg.svd((features - centre) / scale, full_matrices=False)
    damping = 1 - (1 + singular_values**2 / IMAGE_COUNT) ** -0.5
    directions = (np.sqrt(damping)[:, None] * basis).astype(np.float32)
    return FeatureScaler(centre=centre, scale=scale, directions=directions)


def generate_image(size: int, generator: np.random.Generator) -> Pixels:
    """Generate (size, size, 3) pixels: textured blobs with random colour, grain and gamma."""
    uniform = generator.uniform
    frequencies = np.fft.fftfreq(size)
    radii = np.hypot(frequencies[:, None] * 2 ** uniform(-1.5, 1.5), frequencies)
    radii[0, 0] = 1

    def generate_field(exponent: float, channel_count: int) -> Floats:
        """Generate standardized noise whose amplitude falls as frequency ** -`exponent`."""
        spectrum = np.fft.fft2(generator.normal(size=(channel_count, size, size)))
        field = np.fft.ifft2(spectrum / radii**exponent).real.transpose(1, 2, 0)
        standardized: Floats = (field - field.mean(axis=(0, 1))) / field.std()
        return standardized

    image = uniform(0, 1, 3) * np.ones((size, size, 3))
    for _ in range(generator.integers(1, 6)):
        shape = generate_field(uniform(1.5, 3.5), 1) - uniform(-0.5, 1.5)
        mask = (1 + np.tanh(shape * 2 ** uniform(0, 4))) / 2
        texture = uniform(0, 1, 3) + generate_field(uniform(0, 2), 3) * uniform(0, 0.15)
        image += mask * (texture - image)
    grey = image.mean(axis=2, keepdims=True)
    image = grey + (image - grey) * max(0, uniform(-0.5, 1))
    image += generate_field(uniform(0, 1), 1) * uniform(0, 0.06)
    pixels: Pixels = (image.clip(0, 1) ** 2 ** uniform(-1, 1) * 255).astype(np.uint8)
    return pixels
