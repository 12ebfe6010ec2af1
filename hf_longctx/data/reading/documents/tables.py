"""Writes an HTML table as rows of text, in which every cell stays in its column."""

import re

from turbohtml import Element, Markdown, Text

_WIDEST_SPAN = 1000  # as in browsers


def write_table(table: Element, options: Markdown) -> None:
    """Replace a table with Markdown's rows. One that only lays out a page becomes plain blocks."""
    rows = [_children(row, "td", "th") for row in table.select("tr")]  # tables inside it have been replaced already
    texts = [[cell.to_markdown(options).strip() for cell in row] for row in rows]
    is_a_strip = len(rows) == 1 or all(len(row) <= 1 for row in rows)
    has_blocks = any("\n" in text for row in texts for text in row)
    if table.attr("role") == "presentation" or table.select_one("td :is(h1, h2, h3)") or (is_a_strip and has_blocks):
        for part in [table, *table.select("caption, thead, tbody, tfoot, tr, th, td")]:
            part.tag = "div"
        return

    places = _columns(rows)
    used = sorted({column for row in places for column in row})
    cells = [dict(zip(columns, map(_in_one_line, row))) for columns, row in zip(places, texts) if any(row)]
    lines = ["| " + " | ".join(row.get(column, "") for column in used) + " |" for row in cells]
    if lines:
        lines.insert(1, "|" + " --- |" * len(used))
    written = Element("p")
    for line in lines:
        written.extend([Text(line), Element("br")])
    captions = _children(table, "caption")
    for caption in captions:
        caption.tag = "div"
    table.replace_with(*captions, written)


def _columns(rows: list[list[Element]]) -> list[list[int]]:
    """The column in which each cell begins, after those that merged cells take up."""
    free_from: dict[int, int] = {}  # for a column, the first row that no cell from above covers
    places: list[list[int]] = []
    for number, row in enumerate(rows):
        column = 0
        places.append([])
        for cell in row:
            while free_from.get(column, 0) > number:
                column += 1
            places[-1].append(column)
            width = min(max(whole_number(cell, "colspan", 1), 1), _WIDEST_SPAN)
            height = whole_number(cell, "rowspan", 1) or len(rows)  # 0 reaches to the end
            if height > 1:
                free_from |= dict.fromkeys(range(column, column + width), number + height)
            column += width
    return places


def _in_one_line(cell: str) -> str:
    without_rules = re.sub(r"(?m)^\|(?: --- \|)+\s*$", "", cell)  # of a table inside the cell
    return " ".join(without_rules.split()).replace("|", "\\|")


def _children(element: Element, *tags: str) -> list[Element]:
    return [child for child in element.children if isinstance(child, Element) and child.tag in tags]


def whole_number(element: Element, attribute: str, default: int) -> int:
    found = re.match(r"\s*-?[0-9]{1,9}", element.attr(attribute) or "")
    return int(found[0]) if found else default
