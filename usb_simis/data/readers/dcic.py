"""Reads the annotations.json of the DCIC benchmark, in which each entry is one vote."""

import os
from pathlib import Path

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from ...errors import InputError
from ...text import read_text
from .annotation import Annotation, AnnotationSet, build_single_vote, resolve_image_path

FILE_NAME = "annotations.json"


class _Vote(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    image_path: str
    class_label: str | None = None


class _VoteSet(BaseModel):
    annotations: list[_Vote]


def read_annotations(file: Path) -> AnnotationSet:
    """Return the votes in `file`, or raise InputError if it is not in DCIC's format."""
    try:
        vote_sets = TypeAdapter(list[_VoteSet]).validate_json(read_text(file))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "/".join(map(str, first_error["loc"])) or "the top level"
        raise InputError(f"{file} is not in DCIC's format: at {location}, {first_error['msg']}") from None
    directory = os.fspath(file.parent)
    votes = [vote for vote_set in vote_sets for vote in vote_set.annotations]
    paths = {raw_path: _resolve_path(directory, raw_path) for raw_path in {vote.image_path for vote in votes}}
    entries = [
        Annotation(
            paths[vote.image_path],
            build_single_vote(vote.class_label or ""),
            source_location=str(file),
            raw_path=vote.image_path,
        )
        for vote in votes
    ]
    return AnnotationSet(entries, notes=[f"Read {file} as DCIC votes"], is_vote_table=True)


def _resolve_path(directory: str, raw_path: str) -> str:
    """Resolve `raw_path` with or else without its first component, the dataset's name, which may have changed."""
    if os.path.isfile(path := resolve_image_path(directory, raw_path)):
        return path
    return resolve_image_path(directory, raw_path.replace("\\", "/").partition("/")[2])
