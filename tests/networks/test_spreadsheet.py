import pytest

from ormf.pipeline.spreadsheet import as_text


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "-1\n=2"])
def test_a_formula_stays_text(cell):
    assert as_text(cell) == "'" + cell


@pytest.mark.parametrize("cell", ["", "Ann", "a=b", "007", "-3", "+4.5", "-1e-3", "-.5", "'quoted"])
def test_other_cells_are_unchanged(cell):
    assert as_text(cell) == cell
