import importlib.util
import re
import urllib.error

import numpy as np
import pytest
import sklearn.datasets
import torch
from sklearn.utils import Bunch

import kstgp_fast as kg
from kstgp_fast.cli import main, speed, tables

FEATURES = np.random.default_rng(0).normal(0, 3, (12, 4)).round(4)
LABELS = ["0", "1"] * 6
HEADER = "variance,skewness,kurtosis,entropy,class"
LINES = [",".join([*map(str, row), label]) for row, label in zip(FEATURES, LABELS, strict=True)]
PLAIN = "\n".join(LINES) + "\n"
HEADED = f"{HEADER}\n{PLAIN}"
NUMBERED = "".join(f"{i},{line}\n" for i, line in enumerate(LINES, 1))
WITH_IDS = "".join(f"{700 + i * i},{line}\n" for i, line in enumerate(LINES))


def without_a_feature(text):
    return re.sub(r"(?m),[^,]*(,\w+)$", r"\1", text)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(tmp_path, content):
    path = tmp_path / "notes.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def accuracies(output, row):
    return [float(x) for x in re.search(rf"{row}\s+([\d.]+)%\s+([\d.]+)%", output).groups()]


def test_the_default_runs_offline(capsys, monkeypatch, tmp_path):
    monkeypatch.delattr(sklearn.datasets, "fetch_openml")
    assert main(["demo"]) == 0
    output, progress = capsys.readouterr()
    assert "120/120" in progress
    assert min(accuracies(output, "R = 1") + accuracies(output, "RBF kernel")) > 90
    assert "backend: SIMD kernels" in output
    assert len(re.findall(r"rows: [\d.]+x", output)) == 2
    assert ">flavanoids<" in (tmp_path / "kstgp-report.html").read_text(encoding="utf-8")


def test_the_report_never_replaces_the_data(tmp_path, capsys):
    path = str(saved(tmp_path, PLAIN))
    assert main(["demo", "--data", path, "--report", "notes.csv"]) == 2
    assert "would overwrite the data" in capsys.readouterr().err
    assert main(["demo", "--report", "missing/report.html"]) == 2
    assert "a folder that exists" in capsys.readouterr().err


def test_a_read_only_report_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "kept.html").touch(0o444)
    assert main(["demo", "--report", "kept.html"]) == 2
    output, error = capsys.readouterr()
    assert "read-only: 'kept.html'" in error
    assert not output


@pytest.mark.slow
def test_the_papers_case_study(banknote_path, capsys):
    assert main(["demo", "--data", str(banknote_path), "--seed", "2"]) == 0
    output = capsys.readouterr().out
    assert "960 training and 412 test rows" in output
    assert accuracies(output, "R = 1") == [100, 100]
    assert float(re.search(r"noise feature: ([\d.]+)%", output)[1]) < 3


def test_banknotes_come_from_openml(monkeypatch):
    def fetch(*, data_id, **_):
        assert data_id == 1462
        return Bunch(data=FEATURES, target=np.array(["1", "2"] * 6, dtype=object))

    monkeypatch.setattr(sklearn.datasets, "fetch_openml", fetch)
    data = tables.load("banknote")
    assert (data.names, data.labels.tolist()) == (tables.BANKNOTE_FEATURES, LABELS)


@pytest.mark.parametrize("error", [urllib.error.URLError("no route"), ValueError("bad checksum")])
def test_a_failed_fetch_says_how_to_pass_a_copy(error, monkeypatch, capsys):
    def fetch(**_):
        raise error

    monkeypatch.setattr(sklearn.datasets, "fetch_openml", fetch)
    assert main(["demo", "--data", "banknote"]) == 2
    message = capsys.readouterr().err
    assert str(error) in message
    assert "--data PATH" in message


def test_a_missing_extra_is_named(monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "sklearn" and find(name, *rest)
    )
    assert main(["demo"]) == 2
    assert "needs scikit-learn: pip install 'kstgp_fast[explain]'" in capsys.readouterr().err


def test_no_speed_up_is_given_for_a_wrong_result(monkeypatch):
    right = speed.plain_layer
    monkeypatch.setattr(speed, "plain_layer", lambda *a, **k: 1.1 * right(*a, **k))
    with pytest.raises(RuntimeError, match="disagree"):
        speed.time_step([kg.GPLinear(3, 2)], torch.rand(8, 3))


SAVED_FORMS = {
    "plain": PLAIN,
    "header": HEADED,
    "bom and crlf": "\ufeff" + HEADED.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "blank rows": "\n" + HEADED.replace("\n", "\n\n,,,,\n"),
    "semicolons and decimal commas": HEADED.replace(",", ";").replace(".", ","),
    "spaces and decimal commas": PLAIN.replace(",", " ").replace(".", ","),
    "tabs": HEADED.replace(",", "\t"),
    "pipes": HEADED.replace(",", " | "),
    "spaces": "  " + HEADED.replace(",", "   "),
    "padded": HEADED.replace(",", ", "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in [HEADER, *LINES]),
    "trailing separators": HEADED.replace("\n", ",\n"),
    "title and comment": "Banknotes,,,,\n# from UCI\n" + HEADED,
    "pandas' index": f",{HEADER}\n" + "".join(f"{i},{line}\n" for i, line in enumerate(LINES)),
    "row numbers and no header": NUMBERED,
    "R's row names": f"{HEADER}\n{NUMBERED}",
    "a title and no header": "Banknotes,,,,\n" + PLAIN,
    "a comment and no header": "# from UCI\n" + PLAIN,
    "float labels": PLAIN.replace("\n", ".0\n"),
    "extra column": re.sub(r"(?m)^(.+)$", r"note,\1", HEADED),
    "class first": re.sub(r"(?m)^(.*),(\w+)$", r"\2,\1", HEADED),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them(form, tmp_path):
    data = tables.load(str(saved(tmp_path, SAVED_FORMS[form])))
    assert np.array_equal(data.features, FEATURES)
    assert (data.names, data.labels.tolist()) == (tables.BANKNOTE_FEATURES, LABELS)


UNNAMED = "column 1,column 2,column 3,column 4"
OTHER_COLUMNS = {
    "numpy's header": ("# a,b,c,d,kind\n" + PLAIN, "a,b,c,d"),
    "numpy's header and spaces": (("# a,b,c,d,class\n" + PLAIN).replace(",", " "), "a,b,c,d"),
    "a comment that is no header": ("# a b c d kind\n" + PLAIN, UNNAMED),
    "a long preamble": ("# notes\n" * 5 + PLAIN, UNNAMED),
    "a sentence and spaces": ("# made by us last year\n" + PLAIN.replace(",", " "), UNNAMED),
    "# over row numbers": ("#,a,b,c,d,kind\n" + NUMBERED, "a,b,c,d"),
    "pandas' numbers": ("0,1,2,3,4\n" + PLAIN, "0,1,2,3"),
    "pandas' numbers and index": (",0,1,2,3,4\n" + NUMBERED, "0,1,2,3"),
    "row numbers": ("sample,a,b,c,d,kind\n" + NUMBERED, "a,b,c,d"),
    "ids": ("Plant ID,a,b,c,d,kind\n" + WITH_IDS, "a,b,c,d"),
    "a feature named like an index": ("index,b,c,d,kind\n" + PLAIN, "index,b,c,d"),
    "y as a coordinate": ("x,y,z,w,kind\n" + PLAIN, "x,y,z,w"),
    "y as the class": (re.sub(r"(?m)^(.*),(\w+)$", r"\2,\1", "a,b,c,d,y\n" + PLAIN), "a,b,c,d"),
    "y after the class": (
        re.sub(r"(?m)^(.*),(\w+)$", r"\2,\1", "x,y,z,w,class\n" + PLAIN),
        "x,y,z,w",
    ),
}


@pytest.mark.parametrize("form", OTHER_COLUMNS)
def test_other_columns_do_not_get_the_banknotes_names(form, tmp_path):
    content, names = OTHER_COLUMNS[form]
    data = tables.load(str(saved(tmp_path, content)))
    assert np.array_equal(data.features, FEATURES)
    assert (data.names, data.labels.tolist()) == (names.split(","), LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "found no rows of numbers"),
        (b"PK\x03\x04\xff\xfe", "not UTF-8 text"),
        ("hello\nworld\n", "found no rows of numbers"),
        ("1,2,3\n4,5,6\n", "expected 5 columns .* got 3"),
        (PLAIN + "1,2,3\n", "line 13 has 3 values, but 5 are expected"),
        (PLAIN + "1,,3,4,0\n", "line 13, column 'skewness': the value is missing"),
        ("1,2,x,4,0\n" + PLAIN, "line 1, column 'kurtosis': 'x' is not a finite number"),
        (PLAIN + "#DIV/0!,2,3,4,0\n", "line 13, column 'variance': '#DIV/0!' is not a finite"),
        (PLAIN + "1,2,3,inf,0\n", "line 13, column 'entropy': 'inf' is not a finite number"),
        (PLAIN + "1,2,3,4,\n", "line 13, column 'class': the class is missing"),
        (PLAIN + "1,2,3,4,2\n", r"must hold 2 classes; got 3 \(0, 1, 2\)"),
        (PLAIN.replace(",", ";") + "1,234;2;3;4;0\n", "the comma in '1,234' is ambiguous"),
        ("\n".join(LINES[:4]), "each class needs 5 rows"),
        ("a,a,b,c,d\n" + PLAIN, "repeats a name"),
        ("a,b,\nc,d,\nkind\n" + PLAIN, "line 1 is no title .* on one line"),
        ("a,b,c\nd,kind\n" + PLAIN, "line 1 is no title .* on one line"),
        ("# a,b,c\n# d,kind\n" + PLAIN, "line 1 is no title .* on one line"),
        ('"a\n(mm)",b,c,d,kind\n' + PLAIN, "line 1 is no title .* on one line"),
        ('a,b,c,d,"the\nkind"\n' + PLAIN, "line 1 is no title .* on one line"),
        (f"{HEADER}\n" + re.sub("(?m)^(?=.)", "0.5,", PLAIN), "line 1 .* has 6 names"),
        ("# Plants\n#a,b,c,d,kind\n# in mm\n" + PLAIN, "line 2 is no title or row"),
        ("2001,2002,2003,2004,2005\n" + PLAIN, "if line 1 is a header, name its columns in words"),
        ("0.4,0.5,0.6,0.7,class\n" + PLAIN, "if line 1 is a header, name its columns in words"),
        (f"{HEADER}\nx,y,z,?,no\n{PLAIN}", "line 1 is no title or row"),
        ("0.4,0.5,0.6,0.7,9\n" + PLAIN, "if line 1 is a header, name its columns in words"),
        (without_a_feature(NUMBERED), "the first column holds row numbers or ids"),
        (without_a_feature(WITH_IDS), "the first column holds row numbers or ids"),
        ("id,a,b,c,kind\n" + without_a_feature(WITH_IDS), "holds row numbers or ids"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else None,
)
def test_other_files_are_refused_with_the_cause(content, message, tmp_path, capsys):
    assert main(["demo", "--data", str(saved(tmp_path, content))]) == 2
    assert re.search(f"notes.csv.*{message}", capsys.readouterr().err)


def test_a_missing_file_is_named(capsys):
    assert main(["demo", "--data", "banknotes"]) == 2
    assert "banknotes: no such file" in capsys.readouterr().err
