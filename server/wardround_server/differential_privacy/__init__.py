"""The coordinator's side of differential privacy. It only post-processes noisy releases."""
