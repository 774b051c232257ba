"""Sums a CSV of sales by region and by product, and writes report.md."""

import argparse
import csv
import sys
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import NamedTuple

REPORT = Path("report.md")


class Sale(NamedTuple):
    region: str
    product: str
    revenue: Decimal


def read_sales(path: Path) -> list[Sale]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file, restval="")
        try:
            return [parse_sale(row) for row in rows]
        except KeyError as column:
            raise ValueError(f"there is no column {column}") from None
        except InvalidOperation:
            raise ValueError(f"line {rows.line_num} has a bad number") from None


def parse_sale(row: dict[str, str]) -> Sale:
    revenue = Decimal(row["units"]) * Decimal(row["unit_price"])
    return Sale(row["region"], row["product"], revenue)


def table(heading: str, amounts: Iterable[tuple[str, Decimal]]) -> str:
    """A Markdown table of the total for each name, largest first."""
    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    for name, amount in amounts:
        totals[name] += amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    rows = [f"| {name} | {total:,.2f} |" for name, total in ranked]
    return "\n".join([f"| {heading} | Revenue |", "|---|---:|", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="has region, product, units, unit_price")
    path = parser.parse_args().csv
    try:
        sales = read_sales(path)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")

    summary = f"{len(sales)} sales, revenue {sum(s.revenue for s in sales):,.2f}"
    sections = [
        "# Sales report",
        summary,
        table("Region", ((sale.region, sale.revenue) for sale in sales)),
        table("Product", ((sale.product, sale.revenue) for sale in sales)),
    ]
    REPORT.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"{summary}; wrote {REPORT}")


if __name__ == "__main__":
    main()
