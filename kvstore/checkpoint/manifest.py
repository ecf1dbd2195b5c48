"""The JSON that describes a checkpoint, with its format number and a checksum of its own."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from kvstore.errors import CheckpointError

FORMAT = 1
KIND = "kvstore checkpoint"


def plain(value: Any) -> Any:
    """`value` as it will be read back. Arrays and their scalars become lists and numbers."""
    return json.loads(json.dumps(value, default=_listed))


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()


def encode(fields: Mapping[str, Any]) -> str:
    document = plain({"kind": KIND, "format": FORMAT, **fields})
    return json.dumps({**document, "checksum": _checksum(document)}) + "\n"


def decode(text: str | bytes, path: Path) -> dict[str, Any]:
    """The fields given to `encode`. `path` is for errors."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or truncated: {error}") from None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise CheckpointError(f"{path} is damaged, or is not the manifest of a {KIND}")
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise CheckpointError(
            f"{path} has format {version}, which is newer than this release's format {FORMAT}; "
            "upgrade kvstore"
        )
    if document.pop("checksum", None) != _checksum(document) or version != FORMAT:
        raise CheckpointError(f"{path} is damaged: its checksum is wrong")
    del document["kind"], document["format"]
    return document


def _checksum(document: Mapping[str, Any]) -> str:
    """Of the meaning and not the text, so that a change of layout or line ends does no harm."""
    return xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True).encode())
