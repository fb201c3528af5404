"""Users' text, made safe to write into a file that a spreadsheet may open."""

import re

# What Excel, LibreOffice and Google Sheets take as the start of a formula, after any white space.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def as_text(cell: str) -> str:
    """`cell` unchanged, or behind an apostrophe if a spreadsheet would run it as a formula."""
    if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
