import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyvla.errors import UserError
from flyvla.storage.csv_reader import read_table

REQUIRED_COLUMNS = {"name": ["name"], "x": ["x", "east"]}


def parse_csv_text(directory, text):
    (directory / "table.csv").write_bytes(text.encode())
    table = read_table(directory / "table.csv", REQUIRED_COLUMNS, {"y": ["y"]})
    return table.columns["name"], table.parse_numbers("x").tolist()


@given(
    numbers=st.lists(st.floats(-1e7, 1e7), min_size=1, max_size=5),
    separator=st.sampled_from([",", ";", "\t", ", ", " | "]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    preamble=st.sampled_from(["", "\ufeff", "Flight 3, by the oak; x\n\n", "sep=;\n", "\n\n", "# "]),
    convert_case=st.sampled_from([str.lower, str.upper, str.title]),
    blank_row=st.sampled_from(["", "\n", "{0}{0}\n"]),
    use_decimal_commas=st.booleans(),
)
def test_table_values_are_independent_of_csv_dialect(
    tmp_path_factory, numbers, separator, newline, preamble, convert_case, blank_row, use_decimal_commas
):
    cells = [repr(number).replace(".", "," if use_decimal_commas and separator == ";" else ".") for number in numbers]
    rows = [[convert_case("name"), "notes", convert_case("east")], *(['"oak, old"', "", cell] for cell in cells)]
    text = preamble + "".join(separator.join(row) + "\n" + blank_row.format(separator) for row in rows)
    names, values = parse_csv_text(tmp_path_factory.getbasetemp(), text.replace("\n", newline))
    assert names == ["oak, old"] * len(numbers)
    assert values == numbers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\nname,x\n\na,n/a", 'line 4: x is "n/a", expected a number'),
        ("name,x\na,nan", 'x is "nan"'),
        ("name,x\na,1e999", 'x is "1e999"'),
        ("name,x\na", 'x is ""'),
        ("name,x\na,1,5", "line 2: it has 3 cells"),
        ('name,x\na,"1,234"', "thousands or decimals"),
        ("name;x\na;1.234\nb;2,5", "same decimal mark"),
        ("name,x,east\na,1,2", "2 columns could be x"),
        ("name,easting\na,1", "no column x. Line 1 has: name, easting"),
        ("name,x\n", "no rows"),
        ('name,x,y\na,1,"2\nb,3,4\nc,5,6\n', "quote"),
        ("", "is empty"),
    ],
)
def test_invalid_or_ambiguous_table_error_names_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_csv_text(tmp_path, text)
