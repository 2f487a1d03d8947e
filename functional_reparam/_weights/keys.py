"""The keys under which links store their fields."""

from collections.abc import Mapping

from .._base.errors import describe, listing, suggest
from .._base.protocol import Field, Transform, shared_key


def key_of(name: str, transform: Transform, field: str) -> str:
    """Return the key under which a transform of the tensor `name` stores a field."""
    suffix = field if transform.name is None else f"{transform.name}_{field}"
    return shared_key(transform, field) or f"{name}_{suffix.replace('.', '_')}"


def check_share(transform: Transform, fields: Mapping[str, Field], title: str) -> None:
    """Refuse a `share=` that is malformed, names no field, or names running state."""
    share = transform.share
    if share is None:
        return
    keys = list(share.values()) if isinstance(share, Mapping) else [share]
    if not all([isinstance(key, str) and key != "" for key in keys]):
        raise TypeError(
            f"share= of {title} must be a name, or a dict from field to key, not {describe(share)}."
        )
    for field in share if isinstance(share, Mapping) else ():
        if field not in fields:
            owned = f" It owns {listing(fields)}." if fields else " It owns nothing."
            raise ValueError(
                f"share= of {title} names {field!r}, which is not one of its fields."
                + (suggest(str(field), fields) or owned)
            )
    for field in fields:
        if fields[field].role == "state" and shared_key(transform, field):
            raise ValueError(
                f"{title} would share its running state {field!r}, which each owner would "
                "overwrite. Name the other fields alone, as share={field: key}."
            )


def two_owners(key: str, owners: str) -> str:
    """Return the error for a key that is claimed twice."""
    return (
        f"The key {key!r} is claimed by {owners}. Give a transform a name= to set its keys apart."
    )
