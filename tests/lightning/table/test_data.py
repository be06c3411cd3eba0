import csv
import itertools
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.lightning.table.samples import houses, written
from torchitl.lightning.table import TableDataModule, TableError
from torchitl.lightning.table.columns import Unpack

CLEAN = houses().to_csv(index=False, lineterminator="\n")


def encoded(path, targets="price", **arguments):
    data = TableDataModule(path, targets, **arguments)
    return data.encode(data.layout, data.path).tensors


def with_cell(column, value, row=3):
    table = houses().astype(object)
    table.loc[row, column] = value
    return table


def test_columns_are_standardised_by_the_training_rows_alone():
    table = houses(100)
    table.loc[70:, ["area", "price"]] *= 3
    data = TableDataModule(written(table), "price", ordered=True)
    x, y, _ = data.encode(data.layout, data.path).tensors
    low, centre, high = table.price[:70].quantile([0.25, 0.5, 0.75])
    assert y[:, 0].tolist() == pytest.approx(list((table.price - centre) / (high - low) * 1.349))
    assert (x[:70, 0] > 0).sum() == 35
    assert next(iter(data.test_dataloader()))[1].equal(y[85:])
    one_hot = Unpack(data.layout["inputs"])(x)[:, 1:]
    assert (
        one_hot.tolist() == (table.city.to_numpy()[:, None] == ["NA", "Paris", "Zürich"]).tolist()
    )


def test_the_split_holds_each_row_with_a_target_once():
    table = houses().assign(price=[np.nan] * 20 + list(range(100)))
    data = TableDataModule(written(table), "price")
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    parts = [set(torch.cat([batch[1] for batch in each]).flatten().tolist()) for each in loaders]
    assert [*map(len, parts), len(set.union(*parts))] == [70, 15, 15, 100]


def test_gaps_are_marked_in_inputs_and_have_no_weight_in_targets():
    table = houses().assign(rent=1.0 * np.arange(120), trust=[0, 4] + [2] * 118)
    table.loc[5:20, "area"] = table.loc[2, "rent"] = np.nan
    data = TableDataModule(written(table, na_rep="N/A"), ["price", "rent"], weight="trust")
    x, y, weights = data.encode(data.layout, data.path).tensors
    assert weights[:4].tolist() == [[0, 0], [1, 1], [0.5, 0], [0.5, 0.5]]
    assert y.isfinite().all()
    inputs = Unpack(data.layout["inputs"])(x)
    assert inputs.shape[1] == 5
    assert inputs[:, 1].tolist() == table.area.isna().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("area,city,price", "Area,CITY, Price"),
        CLEAN.replace("\n", "\n,,\n \n\n", 5),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("Zürich", unicodedata.normalize("NFD", "Zürich"), 3),
        houses().to_csv(quoting=csv.QUOTE_ALL),
    ],
    ids=["windows", "spaces", "case", "empty rows", "last comma", "accents", "quotes and index"],
)
def test_other_spellings_give_the_clean_result(text):
    clean = encoded(written(CLEAN))
    torch.testing.assert_close(encoded(written(text)), clean, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (CLEAN.replace(",", ";"), {"separator": ";"}, "no column 'price'.*Set separator"),
        (CLEAN.replace(",", "\t"), {"separator": r"\t"}, "no column 'price'.*Set separator"),
        ("Houses\n\n" + CLEAN, {"skip_rows": 2}, "line 3.*skip_rows"),
        ("Houses,,\n" + CLEAN, {"skip_rows": 1}, "only 'Houses'.*skip_rows"),
        (houses().to_csv(index=False, decimal=","), {"decimal": ","}, "no number. Set decimal"),
        (CLEAN.replace("Paris", "PARIS", 2), {"ignore_case": True}, "'PARIS'.*ignore_case"),
        (
            houses().assign(price=houses().price.map("{:,}".format)),
            {"thousands": ","},
            "no number. Set decimal, thousands",
        ),
        (
            houses().assign(owner=list(map("".join, itertools.permutations("abcde")))),
            {"ignore": "Owner"},
            "120 labels in 120 rows.*ignore",
        ),
    ],
    ids=["semicolons", "tabs", "title", "wide title", "commas", "case", "thousands", "names"],
)
def test_a_doubt_is_refused_with_the_argument_that_settles_it(text, arguments, message):
    clean = encoded(written(CLEAN))
    with pytest.raises(TableError, match=message):
        encoded(written(text))
    torch.testing.assert_close(encoded(written(text), **arguments), clean, rtol=0, atol=0)


def test_another_encoding_is_asked_for():
    with pytest.raises(TableError, match=r"not utf-8 text.*encoding"):
        encoded(written(CLEAN, encoding="cp1252"))
    assert encoded("houses.csv", encoding="cp1252")[0].equal(encoded(written(CLEAN))[0])


@pytest.mark.parametrize("cell", ["?", "12 m2", "$5", "1,5", "#DIV/0!", "inf", "1e999"])
def test_one_odd_cell_does_not_make_numbers_into_labels(cell):
    path = written(with_cell("area", cell))
    with pytest.raises(TableError, match=r"column 'area' has .* in data row 4, which is no number"):
        encoded(path)
    assert encoded(path, missing=cell)[0][:, 0].isnan().nonzero().tolist() == [[3]]
    assert "labels" in TableDataModule(path, "price", categories="area").layout["inputs"][0]


def test_a_column_of_two_numbers_and_several_marks_is_not_taken_for_labels():
    cells = ["0", "1"] * 58 + ["?", "-", "unknown", "refused"]
    with pytest.raises(TableError, match=r"'\?' in data row 117, which is no number"):
        encoded(written(houses().assign(area=cells)))


def test_typographic_minus_signs_and_spaces_are_read_as_plain_ones():
    table = houses().assign(area=np.arange(120) * 1000 - 60_000)
    clean = encoded(written(table))
    table["area"] = [f"{n:,}".replace(",", "\u202f").replace("-", "\u2212") for n in table.area]
    torch.testing.assert_close(encoded(written(table), thousands=" "), clean, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["{} kg", "EUR {}", "{}%", "2020-01-0{}", "USD35{}", "R{}00"])
def test_a_few_distinct_numbers_with_units_are_no_labels_either(form):
    with pytest.raises(TableError, match="no number"):
        encoded(written(houses().assign(area=[form.format(row % 3) for row in range(120)])))


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        ("", {}, "No columns"),
        ("area,price\n", {}, "at least one row"),
        (houses(10), {}, "10 rows with a target"),
        (houses()[["price"]], {}, "no column left"),
        (CLEAN.replace("city", "area"), {}, "2 columns named 'area'"),
        (CLEAN + "1,Paris,2,3\n", {}, "Expected 3 fields in line 122"),
        (CLEAN, {"seed": -1}, "seed must be from 0"),
        (with_cell("area", -1), {"weight": "area"}, "row 4, but a weight must be 0 or more"),
        (with_cell("area", ""), {"weight": "area"}, "row 4, but a weight must be 0 or more"),
        (CLEAN, {"targets": "city"}, "no number. The column holds only text"),
        (CLEAN, {"ignore": "town"}, "no column 'town'"),
        (CLEAN, {"test": 0.9}, "their sum below 1"),
        (CLEAN, {"separator": ", "}, "one character"),
    ],
    ids=range(13),
)
def test_bad_input_is_named(table, arguments, message):
    with pytest.raises(TableError, match=message):
        encoded(written(table), **arguments)


def test_one_digit_after_letters_makes_no_number():
    data = TableDataModule(written(houses().assign(area=["Q1", "SI2", "A-3"] * 40)), "price")
    assert len(data.layout["inputs"][0]["labels"]) == 3


@pytest.mark.parametrize("separator", [";", "\t"])
@pytest.mark.parametrize("column", ["area", "price"])
def test_a_point_that_may_part_thousands_is_asked_about(separator, column):
    def read(cells, **arguments):
        path = written(
            houses().assign(**{"area": 1, "price": 1, column: cells * 60}), sep=separator
        )
        data = TableDataModule(path, "price", separator=separator, **arguments)
        return data.layout, data._table(path).numbers(column)[:2].tolist()

    with pytest.raises(TableError, match=r"'1\.250' in data row 2. Set decimal or thousands"):
        read(["510", "1.250"])
    assert read(["510", "1.250"], thousands=".")[1] == [510, 1250]
    assert read(["510", "1.250"], decimal=".")[1] == [510, 1.25]
    assert read(["0.510", "1.250"])[1] == [0.51, 1.25]
    assert read(["510", "1.25"])[1] == [510, 1.25]


@pytest.mark.parametrize("place", [0, 60, 120])
@pytest.mark.parametrize("footer", ["", ",Source: the land registry,\n"])
def test_a_total_is_refused_wherever_it_stands(place, footer):
    lines = CLEAN.splitlines(keepends=True)
    lines.insert(place + 1, f",Total,{houses().price.sum()}\n")
    path = written("".join(lines) + footer)
    with pytest.raises(TableError, match=f"row {place + 1} .* total of the others.*all_rows"):
        encoded(path)
    assert encoded(path, all_rows=True)[2].sum() == 121


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("marks", [('"', '"'), ('"big', '12" pipe')])
@pytest.mark.parametrize(("column", "last"), [(0, 4), (0, 90), (3, 4), (3, 119)])
def test_stray_quote_marks_swallow_no_row(newline, marks, column, last):
    table = houses().astype(str)
    table.insert(column, "note", "ok")
    table.loc[[3, last], "note"] = marks
    text = newline.join(map(",".join, [table.columns, *table.to_numpy()]))
    with pytest.raises(TableError, match=f"row 4, column 'note', makes one cell of {last - 2} lin"):
        encoded(written(text), ignore="note")


def test_a_cell_that_looks_like_rows_can_be_accepted():
    path = written(houses().assign(note="a, b, c,\nand d"))
    assert len(encoded(path, ignore="note", multiline=True)[0]) == 120


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_predictions_have_a_byte_order_mark_if_the_table_has(encoding):
    data = TableDataModule(written(CLEAN, encoding=encoding), "price")
    data.write_predictions(torch.zeros(120, 1), "out.csv")
    assert Path("out.csv").read_bytes().startswith("area,".encode(encoding))


def test_text_stays_text_in_the_predictions():
    texts = ["=1+1", "+SUM(A1)", "@x", "-a", "007", "-1.5e3", 'a "b",\nc', "NA"]
    table = houses().assign(**{"=note": texts * 15})
    data = TableDataModule(written(table), "price", ignore="=note")
    data.write_predictions(torch.full((120, 1), 1e9 + 0.25, dtype=torch.float64), "out.csv")
    with open("out.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["area", "city", "price", "'=note", "predicted_price"]
    assert [row[3] for row in rows[:8]] == ["'" + text for text in texts[:4]] + texts[4:]
    assert {float(row[4]) for row in rows} == {1e9 + 0.25}
