"""Reads this package's tables of predictions. A row is a label only if a person changed or confirmed it."""

from ...errors import InputError
from ..source import Provenance
from .annotation import AnnotationSet, build_single_vote, normalize_class_name
from .splits import HELD_OUT_SPLITS
from .table_reader import TableReader

_COLUMNS = ("label", "confidence", "predicted_label", "confirmed", "given_label", "provenance", "role")
_UNCONFIRMED_VALUES = {"", "0", "0.0", "false", "no", "n"}


def is_predictions_table(table: TableReader) -> bool:
    """Return whether `predict`, `train` or `cluster` wrote `table`. A user may have deleted a column since."""
    names = set(table.column_names)
    return {"label", "confidence"} <= names and not names.isdisjoint({"error", "predictedlabel", "ambiguity"})


def read_predictions(table: TableReader) -> AnnotationSet:
    """Return the corrected and confirmed labels of `table`, and the labels that its run was provided with.

    Raises InputError if no column shows which rows a person reviewed.
    """
    columns = {name: table.find_column(name) for name in _COLUMNS}
    has_predicted_label = columns["predicted_label"] is not None
    if not has_predicted_label and columns["confirmed"] is None:
        raise InputError(
            f"{table.path} contains a model's predictions, and has no column predicted_label to show which labels you "
            "changed. Add a column named confirmed, with yes in each row that you corrected or checked"
        )
    entries, reviewed_names = [], []
    for location, cells in table.iter_rows():
        label, confidence, predicted_label, confirmation, provided_label, provenance, split_name = (
            "" if index is None else cells[index] for index in columns.values()
        )
        is_changed = label != predicted_label if has_predicted_label else not confidence
        entry = table.build_annotation(location, cells)._replace(provenance=Provenance.PREDICTION)
        if label and (is_changed or confirmation.lower() not in _UNCONFIRMED_VALUES):
            reviewed_names.append(normalize_class_name(label))
            entry = entry._replace(votes=build_single_vote(label))
        else:  # The provided label may have been corrected in another table since, so it does not override.
            entry = entry._replace(votes=build_single_vote(provided_label), overrides_label=False)
        if provenance == Provenance.DATASET or (provenance in Provenance and not entry.overrides_label):
            entry = entry._replace(provenance=provenance)
        if split_name in HELD_OUT_SPLITS:
            entry = entry._replace(split_name=split_name, has_explicit_split=True)
        entries.append(entry)
    note = f"Read {table.path} as predictions: only the {len(reviewed_names)} changed or confirmed ones are labels"
    return AnnotationSet(
        entries, notes=[*table.notes, note], user_entered_names=set(reviewed_names), is_model_output=True
    )
