import pytest

from support.samples import make_plan_keys
from wardround_common.errors import ConfigError
from wardround_common.plan import make_plan, read_plan_file


def test_plan_class_names_match_case_insensitively():
    plan = make_plan(make_plan_keys(("north", ["Normal", "cnv"]), ("south", [" normal ", "dme"])))
    assert plan.list_classes(1) == ["Normal", "cnv"]
    assert plan.list_classes(2) == ["Normal", "cnv", "dme"]


def test_plan_normalizes_keyword_case_and_unicode_form():
    plan = make_plan(
        make_plan_keys(("Zu\u0308rich", "a"), method="Frozen ", head="NCM", backbone="ResNet18")
    )
    assert (plan.method, plan.head, plan.backbone) == ("frozen", "ncm", "resnet18")
    assert plan.sites == ["Z\u00fcrich"]


def test_plan_domain_separates_equal_class_names():
    keys = make_plan_keys(("eye", ["normal"]), ("lung", ["normal"]))
    keys["task"][1]["domain"] = "chest"
    assert make_plan(keys).list_classes(2) == ["normal", "chest:normal"]
    keys["task"][1]["site"] = "eye"
    with pytest.raises(ConfigError, match="two domains"):
        make_plan(keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (make_plan_keys(("a", "x"), epoch=3), "unknown key 'epoch'. Did you mean 'epochs'"),
        ({"task": [{"site": "a", "classes": ["x"], "clases": []}]}, "task 1: unknown key 'clases'"),
        (make_plan_keys(("a", "x"), epochs=0), "epochs: Input should be greater"),
        (make_plan_keys(("../a", "x")), "cannot name a site"),
        (make_plan_keys(("a", "xX")), "duplicate name"),
        (make_plan_keys(("a", ["x\x1b[2J"])), "printable"),
        (make_plan_keys(("a", "x"), ("A", "y")), "differ only in letter case"),
        (make_plan_keys(*[("a", "x")] * 1001), "at most 1000"),
        (make_plan_keys(("a", "x"), weights="w", pretrained=False), "not both"),
        ({}, "task: Field required"),
    ],
)
def test_make_plan_invalid_keys_error_names_cause(keys, message):
    with pytest.raises(ConfigError, match=message):
        make_plan(keys)


def test_read_plan_file_accepts_bom_and_crlf(tmp_path):
    path = tmp_path / "plan.toml"
    path.write_bytes(
        b'\xef\xbb\xbfweights = "w.st"\r\n[[task]]\r\nsite = "a"\r\nclasses = [0, 1]\r\n'
    )
    plan = make_plan(read_plan_file(path))
    assert (plan.weights, plan.list_classes(1)) == (tmp_path / "w.st", ["0", "1"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epochs = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"epochs: 1", "line 1"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 1_000_001, "over the limit of 1,000,000"),
    ],
    ids=["utf-16", "yaml", "nested", "huge"],
)
def test_read_plan_file_unreadable_error_names_cause(tmp_path, content, message):
    (tmp_path / "plan.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_plan_file(tmp_path / "plan.toml")


def test_make_plan_lists_problems_of_options_and_tasks_together():
    keys = make_plan_keys(("a", "x"), ("A", "y"), ("b", ""), epochs=0, drop_classes=["z"])
    with pytest.raises(ConfigError) as error:
        make_plan(keys)
    expected = ("epochs: Input", "only in letter case", "'b' has no classes", "no task has 'z'")
    assert [text for text in expected if text not in str(error.value)] == []
