"""The columns of an answer in CSV and Parquet, which leave out the labels that it is not by."""

from typing import Any

from resledger.projections.history.efficiency import EFFICIENCY, efficiency_columns
from resledger.projections.history.question import Asked, Question
from resledger.projections.history.usage import USAGE
from resledger.projections.history.utilization import UTILIZATION


def columns_of(question: Question[Any], asked: Asked) -> list[str]:
    every = list(question.answer.__struct_fields__)
    labels = ["bucket"] * bool(asked.bucket) + list(asked.by)
    if question is USAGE:
        figures = ["reserved_seconds", "charged_seconds", "estimated_seconds"]
        costs = ["cost", "charged_cost"] if asked.rates else []
        return labels + ["parent"] * asked.rollup + figures + costs
    if question is UTILIZATION:
        return [*labels, "state", "reason", "seconds", "share"]
    if question is EFFICIENCY:
        return [*efficiency_columns(asked), *every[every.index("resource") :]]
    return every
