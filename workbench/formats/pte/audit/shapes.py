"""The one check on shapes that every graph format shares."""

from workbench.formats.pte.audit.flatbuffer import MalformedError

MAX_RANK = 16  # ExecuTorch's own limit.


def checked_shape(sizes: list[int]) -> tuple[int, ...]:
    if len(sizes) > MAX_RANK:
        raise MalformedError(f"a tensor has {len(sizes):,} dimensions, and ExecuTorch allows {MAX_RANK}")
    if any(size < 0 for size in sizes):
        raise MalformedError(f"a tensor has the shape {sizes}")
    return tuple(sizes)
