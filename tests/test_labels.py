"""Labels as people type them: numbers, tags, blanks, slips and integers."""

import json
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import COLOURS, TAGS, fit, folders, greys, independent, load, put, striped, table
from torch.nn import functional as F

from bayes_transfer.bayes.likelihoods import BERNOULLI
from bayes_transfer.cli import main
from bayes_transfer.data.options import ReadOptions
from bayes_transfer.models.state import TASKS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:A full refit")
NAN = float("nan")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sheets")
    for i in range(20):
        put(root / f"{i}.png", np.zeros((4, 4), np.uint8))
    return root


def read(root, task, heading, rows, separator=",", **options):
    lines = [f"{i}.png{separator}{row}" for i, row in enumerate(rows)]
    (root / "t.csv").write_text("\n".join([heading, *lines]), "utf-8")
    return TASKS[task].open(root / "t.csv", options=ReadOptions(**options))


def numbers(root, rows, separator=";", **options):
    return read(root, "regression", f"file{separator}value", rows, separator, **options).values[
        :, 0
    ]


@pytest.mark.parametrize(
    ("rows", "separator", "wanted"),
    [
        (["850,5", "1.250"], ";", [850.5, 1250]),
        (["1.250.000", "1.100"], ";", [1_250_000, 1100]),
        (["1,250.5", "1,100"], ";", [1250.5, 1100]),
        (["1 250,5", "2\u202f000", "1'100"], ";", [1250.5, 2000, 1100]),
        (["0,95", "1,750", "2"], ",", [0.95, 1.75, 2]),
        (["1.375", "2.125", "3"], ",", [1.375, 2.125, 3]),
        (["12%", "7,5 %"], ";", [12, 7.5]),
        (["1.250", "0.125", "940"], ";", [1.25, 0.125, 940]),
    ],
)
def test_numbers_that_show_their_decimal_mark(root, rows, separator, wanted):
    np.testing.assert_allclose(numbers(root, rows, separator), wanted)


@pytest.mark.parametrize(
    ("rows", "separator"),
    [
        (["1.250", "940"], ","),
        (["1.250", "85"], ","),
        (["1.250", "2.100"], ";"),
        (["1,250", "2"], ","),
        (["1,250", "2"], ";"),
    ],
)
def test_numbers_that_do_not(root, rows, separator):
    with pytest.raises(ValueError, match="ambiguous.*decimal="):
        numbers(root, rows, separator)
    assert sorted(numbers(root, rows, separator, decimal=mark)[0] for mark in ".,") == [1.25, 1250]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.integers(-(10**7), 10**7), min_size=2, max_size=4, unique=True),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([".,", ",.", ", ", "."]),
)
def test_a_number_is_read_rightly_or_refused(root, wholes, places, marks):
    wanted = np.array(wholes) / 10**places
    table = str.maketrans({".": marks[0], ",": marks[1:]})
    try:
        found = numbers(root, [f"{number:,.{places}f}".translate(table) for number in wanted])
    except ValueError as error:
        assert "ambiguous" in str(error)
    else:
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_comma_that_shifts_the_columns_is_refused(root):
    with pytest.raises(ValueError, match="more cells than headings"):
        read(root, "regression", "file,value,site", ["1,5,north", "2,south"])


def tags(root, heading, rows, separator=",", **options):
    images = read(root, "multilabel", heading, rows, separator, **options)
    return list(images.classes), images.values.tolist()


@pytest.mark.parametrize(
    ("heading", "rows", "names"),
    [
        ("file,dent,rust", ["Yes,no", "N,y", "TRUE,true"], ["dent", "rust"]),
        ("file,dent,rust", ["x,", ",X", "x,x"], ["dent", "rust"]),
        ("file,labels", ['"[1, 0]"', '"[0, 1]"', '"[1, 1]"'], ["0", "1"]),
        ("file,labels", ["1,0", "0,1", "1,1"], ["0", "1"]),
        ("file,labels", ["1 0", "0 1", "1 1"], ["0", "1"]),
        ("file,dent,rust", ["✓,x", "x,✓", "✓,✓"], ["dent", "rust"]),
        ("file,labels", ["(a) x", "y (b)", "(a) x;y (b)"], ["(a) x", "y (b)"]),
        ("file,labels", ["10", "01", "11"], ["0", "1"]),
        (
            "file,labels",
            ['"[""a, \\""b""]"', "['\\u9508']", '"[""a, \\""b"", ""锈""]"'],
            ['a, "b', "锈"],
        ),
        ("file,labels", ["['a b']", "c d", "['a b' 'c d']"], ["a b", "c d"]),
        ("file,labels", ["a", "b", "a b"], ["a", "b"]),
    ],
)
def test_tags_in_other_forms(root, heading, rows, names):
    assert tags(root, heading, rows) == (names, [[1, 0], [0, 1], [1, 1]])


def test_a_space_within_a_tag_or_between_two(root):
    assert tags(root, "file,tags", ["bare soil", "open water", ""])[0] == [
        "bare soil",
        "open water",
    ]
    rows = ["open water", "water", "trees"]
    with pytest.raises(ValueError, match="'open water'.*tag_separator="):
        tags(root, "file,tags", rows)
    assert tags(root, "file,tags", rows, tag_separator="")[0] == sorted(rows)
    assert tags(root, "file,tags", rows, tag_separator=" ")[0] == ["open", "trees", "water"]


def test_a_blank_is_unknown_only_where_other_cells_say_no(root):
    _, values = tags(root, "file,dent,rust", ["yes,x", "no,", ",x"])
    np.testing.assert_array_equal(values, [[1, 1], [0, 0], [NAN, 1]])


def test_an_unknown_tag_adds_nothing_to_the_loss():
    logits = torch.randn(5, 2, generator=torch.Generator(), requires_grad=True)
    targets = torch.tensor([[1, 0], [0, NAN], [NAN, 1], [1, 1], [NAN, NAN]])
    known = ~targets.isnan()
    wanted = F.binary_cross_entropy_with_logits(logits[known], targets[known], reduction="sum")
    loss, gradient = BERNOULLI.loss(logits.detach(), targets)
    assert loss == pytest.approx(wanted.item())
    torch.testing.assert_close(gradient, torch.autograd.grad(wanted, logits)[0])


def test_unknown_tags_are_neither_learned_nor_scored(tmp_path):
    def sheet(seed, blank):
        files = [
            put(tmp_path / f"{seed}-{i}.png", striped(t, 100 * seed + i))
            for i, t in enumerate(TAGS * 2)
        ]
        columns = {
            name: ["yes" if name in t else "no" for t in TAGS * 2] for name in list(COLOURS)[:2]
        }
        columns["red"] = [
            "" if i >= 12 and blank else cell for i, cell in enumerate(columns["red"])
        ]
        return table(tmp_path / f"{seed}.csv", file=files, **columns)

    fit(sheet(0, True), task="multilabel", groups=str, out=tmp_path / "model")
    model = load(tmp_path / "model").update(sheet(1, True), groups=str)
    for test in (sheet(2, False), sheet(3, True)):
        scores = model.evaluate(test)
        assert scores["f1_by_tag"] == {"blue": 1, "red": 1} and scores["nll"] < 0.1
    assert "nan" not in model.report(test, tmp_path / "report.html").read_text().split("<img")[0]


@pytest.mark.parametrize(
    ("task", "heading", "rows"),
    [
        ("classification", "file,label", ["cat", "", "dog", "#N/A"]),
        ("classification", "file,cat,dog", ["1,0", "0,0", "0,1", ","]),
        ("regression", "file,value", ["1", "NA", "2.5", ""]),
        ("multilabel", "file,cat,dog", ["1,0", ",", "0,1", ","]),
    ],
)
def test_a_partly_labelled_sheet(root, task, heading, rows):
    with pytest.warns(UserWarning, match="Left out 2 of the 4 rows.*1.png, 3.png"):
        images = read(root, task, heading, rows)
    assert images.names == [str(root / "0.png"), str(root / "2.png")]


@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize(
    ("rare", "questioned"),
    [
        *((slip, True) for slip in ("defcet", "defct", "deffect", "defekt", "defects", "de-fect")),
        *((other, False) for other in ("defect 2", "defect b", "perfect", "nodefect")),
    ],
)
def test_a_misspelling_is_questioned(root, task, rare, questioned):
    with warnings.catch_warnings(record=True, action="always") as told:
        read(root, task, "file,label", ["defect", "good"] * 4 + [rare], tag_separator=";")
    assert any(f"{rare!r} of 'defect'" in str(w.message) for w in told) == questioned


def test_a_misspelt_class_in_an_update_is_questioned(tmp_path):
    model = fit(folders(tmp_path / "a"))
    with pytest.warns(UserWarning, match="'bleu' of 'blue'"):
        model.update(folders(tmp_path / "b", seed=1, names={"blue": "bleu"}))


@pytest.mark.parametrize("form", ["array", "csv", "csv of floats", "frame"])
def test_integer_labels_come_back_as_integers(tmp_path, form):
    images, letters = independent(30, 0)
    labels = np.array([{"a": 2, "b": 10, "c": -1}[letter] for letter in letters])
    files = [put(tmp_path / f"{i}.png", image) for i, image in enumerate(images)]
    data = {
        "array": (files, labels),
        "csv": table(tmp_path / "a.csv", file=files, label=labels),
        "csv of floats": table(tmp_path / "b.csv", file=files, label=labels / 1),
        "frame": pd.DataFrame({"file": files, "label": labels}),
    }[form]
    fit(data, out=tmp_path / "model")
    model = load(tmp_path / "model").update((independent(3, 1)[0], [3] * 3))
    found = model.predict(files)
    assert model.classes == found.classes == [-1, 2, 3, 10]
    assert (found.labels == labels).mean() > 0.9 and found.to_frame().label.dtype == np.int64
    assert set().union(*found.sets(0.8), found.decide({10: 3}), model.audit().suggested) <= {
        -1,
        2,
        3,
        10,
    }
    assert all(y in s and str(y) in s for y, s in zip(found.labels, found.sets(0.8), strict=True))
    assert model.update(model.audit()[:5]).classes == model.classes
    assert model.report((independent(6, 2)[0], labels[:6]), tmp_path / "report.html").exists()


def test_text_that_looks_like_integers_stays_text(root, tmp_path):
    assert not read(root, "classification", "file,label", ["007", "8"]).integers
    assert fit(folders(tmp_path, names={"red": "1", "blue": "2"})).classes == ["1", "2"]
    frame = pd.DataFrame({"file": sorted(tmp_path.glob("*/*")), "label": ["1"] * 6 + ["2"] * 6})
    assert fit(frame).classes == ["1", "2"]


@pytest.mark.parametrize(
    ("scale", "options", "wanted"),
    [
        (lambda x: np.rint(30 * x**3), {}, [0, None]),
        (lambda x: 0.02 + 0.96 * x, {}, [0, 1]),
        (lambda x: 100 * x, {}, [0, 100]),
        (lambda x: 1 + np.rint(4 * x), {}, [1, 5]),
        (lambda x: np.floor(5.99 * x), {}, [0, None]),
        (lambda x: np.minimum(20 * x - 5, 11), {}, [None, 11]),
        (lambda x: 20 * x - 5, {}, [None, None]),
        (lambda x: 20 * x - 5, {"bounds": (-5, np.inf)}, [-5, None]),
    ],
)
def test_numbers_keep_within_their_bounds(tmp_path, scale, options, wanted):
    files, truth = greys(tmp_path, 48), scale(np.linspace(0, 1, 48))
    truth = np.r_[
        truth[0],
        np.random.default_rng(0).permuted(truth[1:-1].reshape(-1, 2), axis=1).ravel(),
        truth[-1],
    ]
    fit((files, truth), task="regression", groups=str, out=tmp_path / "model", **options)
    model = load(tmp_path / "model")
    found = model.predict(
        [*greys(tmp_path, 48, 1), np.full((32, 32), 255, np.uint8), np.zeros((32, 32), np.uint8)]
    )
    ends = found.intervals(0.9)
    assert model.record["data"]["bounds"] == wanted
    assert (ends[:, 0] <= found.values).all() and (found.values <= ends[:, 1]).all()
    assert ends.min() < truth.min() if wanted[0] is None else ends.min() >= wanted[0]
    assert ends.max() > truth.max() if wanted[1] is None else ends.max() <= wanted[1]


def test_a_bound_that_later_numbers_cross_is_lifted_unless_it_was_given(tmp_path):
    first, later = ((greys(tmp_path, 24, seed), np.arange(24.0) - seed) for seed in (0, 1))
    model = fit(first, task="regression", groups=str)
    assert model.update(later, groups=range(24)).record["data"]["bounds"] == [None, None]
    with pytest.raises(ValueError, match="-1 lies outside bounds"):
        fit(later, task="regression", bounds=(0, None))
    with pytest.raises(ValueError, match="bounds= is for a number"):
        fit(independent(12, 0), bounds=(0, 1))


def test_the_command_line_settles_a_table(tmp_path, small_timm):
    cells = [f"{1 + i // 10}.{i % 10}00" for i in range(12)]
    data = table(tmp_path / "t.csv", ";", file=greys(tmp_path, 12), value=cells)
    arguments = ["fit", str(data), "--task", "regression", "--out", str(tmp_path / "model")]
    arguments += ["--backbone", small_timm, "--image-size", "32", "--bounds", "1000", "inf"]
    main([*arguments, "--decimal", ","])
    record = json.loads((tmp_path / "model" / "model.json").read_text())["record"]["data"]
    assert record["bounds"] == [1000, None] and record["table"]["decimal"] == ","


def test_an_export_keeps_to_the_bounds(tmp_path):
    model = fit(
        (greys(tmp_path, 24), np.arange(24)), task="regression", groups=str, bounds=(None, 23)
    )
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["values"], {"images": np.full((1, 32, 32, 3), 255, np.uint8)})[0] == 23
    assert json.loads(session.get_modelmeta().custom_metadata_map["bounds"]) == [None, 23]


def test_other_spellings_of_a_label_and_a_row_of_totals(root):
    (root / "t.csv").write_text(
        "file,label\n0.png,1.0e+01\n1.png,２\n2.png,2\n3.png,NaN\nTotal,14", "utf-8"
    )
    with pytest.warns(UserWarning, match="Total"), pytest.warns(UserWarning, match="no label: 3"):
        images = TASKS["classification"].open(root / "t.csv")
    assert images.integers and [images.classes[i] for i in images.labels] == ["10", "2", "2"]
    assert tags(root, "file,tags", ["bare soil;a", "bare soil", "bare\xa0soil", ""])[0] == [
        "a",
        "bare soil",
    ]


def test_typed_numbers_beside_decimal_commas_are_not_taken_for_thousands(root):
    frame = pd.DataFrame({"file": ["0.png", "1.png"], "value": [1.125, "3,5"]})
    frame.to_excel(root / "t.xlsx", index=False)
    with pytest.raises(ValueError, match="ambiguous"):
        TASKS["regression"].open(root / "t.xlsx")


def test_a_column_of_splits_with_a_gap_is_not_passed_over(root):
    with pytest.raises(ValueError, match="has the split ''"):
        read(root, "classification", "file,label,set", ["a,train", "b,train", "a,test", "b,"])


@pytest.mark.parametrize(
    ("heading", "values", "high"),
    [
        ("operating_hours", [1, 4, 9], None),
        ("grade", [55, 93], None),
        ("weight", [20, 100], None),
        ("Star rating", [1, 4], 4),
    ],
)
def test_only_a_scale_is_bounded_by_its_heading(heading, values, high):
    assert TASKS["regression"].bounds(np.float32(values)[:, None], [heading], None)[1] == high
