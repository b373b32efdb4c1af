"""A run recovers from corrupt weights in a site's cache."""

from support.samples import run_simulation
from wardround_client.data.weight_cache import WeightCache


def test_simulation_with_each_weights_file_truncated_once_gives_same_model(
    images, tmp_path, monkeypatch
):
    """Covers weights that the coordinator sent, and students that the site trained."""
    options = {"tasks": "a,b/c,d", "gate": False}
    expected = run_simulation(images, tmp_path / "intact", **options).model_path.read_bytes()
    truncated_paths, add_weights = set(), WeightCache.add

    def add_truncated_once(cache, content):
        digest = add_weights(cache, content)
        if (path := cache._get_path(digest)) not in truncated_paths:
            truncated_paths.add(path)
            path.write_bytes(content[:1000])
        return digest

    monkeypatch.setattr(WeightCache, "add", add_truncated_once)
    run = run_simulation(images, tmp_path / "truncated", **options)
    assert len({path.name for path in truncated_paths}) == 3
    assert run.model_path.read_bytes() == expected
