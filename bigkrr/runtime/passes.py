"""One streamed pass over rows, in waves of one task a slot."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from bigkrr.arrays import spans
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.runtime.calls import Call, Runtime, Slot, unique_name
from bigkrr.runtime.site import Site

READ_BYTES = 256_000_000  # In one task that reads its rows itself.
SENT_BYTES = 24_000_000  # In one task whose rows are sent, and wait in the worker's memory.


def stream(
    runtime: Runtime,
    phase: str,
    sources: Sequence[Rows | None],
    block_rows: int,
    task: Callable[..., Any],
    arguments: tuple[Any, ...],
    combine: Callable[[Any, Any], Any] | None = None,
    needs: Sequence[tuple[str, int]] = (),
    most_blocks: int = 1000,
) -> Iterator[Any]:
    """Run `task(site, blocks, *arguments)`, where `blocks` yields one block of each source at a time.

    Yields each wave's results in the order of the rows, or their combination.
    """
    partition = Partition.even(next(len(rows) for rows in sources if rows is not None), block_rows)
    supplies = {
        unique_name("rows"): None if rows is None else RowBlocks(rows, partition, is_reused=False)
        for rows in sources
    }
    present = {name: supply for name, supply in supplies.items() if supply is not None}
    names = tuple(name if name in present else None for name in supplies)
    n_blocks, done, dealt = len(partition), 0, 0
    each = most_blocks
    for name, supply in present.items():
        runtime.provide(name, supply)
        if n_blocks > 1:
            room = READ_BYTES if runtime.reaches(supply) else SENT_BYTES
            each = min(each, max(room // (block_rows * supply.rows.row_bytes), 1))

    def make_calls(slots: list[Slot]) -> list[Call]:
        nonlocal dealt
        dealt = min(n_blocks - done, each * len(slots))
        hands = (range(done + span.start, done + span.stop) for span in spans(dealt, -(-dealt // len(slots))))
        return [
            Call(
                slot,
                partial(_with_blocks, task, names, hand),
                arguments,
                [*needs, *((name, i) for name in present for i in hand)],
            )
            for slot, hand in zip(slots, hands, strict=False)
        ]

    try:
        while done < n_blocks:
            runtime.progress.report(phase, done / n_blocks)
            yield runtime.run(phase.split()[0], make_calls, combine)
            done += dealt
    finally:
        runtime.forget(*present)


def _with_blocks(
    task: Callable[..., Any], names: tuple[str | None, ...], hand: range, site: Site, *arguments: Any
) -> Any:
    def blocks() -> Iterator[list[Any]]:
        for index in hand:
            site.check()
            yield [name and site.fetch(name, index) for name in names]

    return task(site, blocks(), *arguments)
