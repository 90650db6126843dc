"""Vectors whose rows stay on the workers, in blocks, and the messages that blocks exchange.

An operation on such vectors is only queued. The queue runs on every block, in one round, when a result is read.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, product
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from bigkrr.arrays import Matrix
from bigkrr.runtime.rounds import Call, Mail, Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.solvers.vectors import VectorsLost, VectorSpace

T = TypeVar("T")

CHECKPOINT_SHARE = 0.01  # Of a solve's time goes into gathering its iterate, where workers can be lost.
GROWTH = 1.25  # The blocks are dealt again if new threads would make a round so many times as fast.


class Here(NamedTuple):
    """Where an operation runs. It is given this in place of the class `Here` among its arguments."""

    cache: WorkerCache
    block: int


class Fetched(NamedTuple):
    """An argument that stands for an item of a provided source: by default, that with the block's number."""

    name: str
    item: int | None = None

    def at(self, block: int) -> tuple[str, int]:
        return self.name, block if self.item is None else self.item


class ForEachBlock(list[Any]):
    """An argument with a value for each block, which is sent to that block alone."""


class _Held(NamedTuple):
    number: int  # Of a value that each block holds.


class _Sent(NamedTuple):
    number: int  # Among a round's `ForEachBlock` arguments.


class _Operation(NamedTuple):
    function: Callable[..., Any] | None  # `None` frees the result.
    arguments: tuple[Any, ...]
    result: int | None = None  # The number to hold it under.
    is_returned: bool = False


class BlockVectors(NDArrayOperatorsMixin):
    """Stands for a matrix, or any other value, that each block of a space holds a part of."""

    def __init__(self, space: "BlockSpace", number: int, n_columns: int) -> None:
        self.space, self.number, self.epoch = space, number, space.epoch
        self.shape = space.n_rows, n_columns

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: tuple[Any, ...] = ()) -> Any:
        if method != "__call__":
            return NotImplemented
        if not out:
            return self.space.map(ufunc, *inputs)
        self.space.update(ufunc, *inputs, *out)
        return out[0]

    def __getitem__(self, index: tuple[slice, Any]) -> "BlockVectors":
        return self.space.map(_get_columns, self, _columns_of(index))

    def __setitem__(self, index: tuple[slice, Any], value: Any) -> None:
        self.space.update(_set_columns, self, _columns_of(index), value)

    def __del__(self) -> None:
        self.space.free(self)


class BlockSpace(VectorSpace):
    """Vectors in blocks on the workers. A subclass says which rows are in which block.

    Operations change the blocks in place, so a round cannot be repeated. If one fails, or a worker leaves, a new
    *epoch* begins, and the use of any earlier vectors raises `VectorsLost`.
    """

    epoch: str
    _slots: list[Slot]  # Those that hold the blocks.
    _has_grown: bool

    def __init__(self, runtime: Runtime, n_rows: int, n_blocks: int) -> None:
        self.runtime, self.n_rows, self.n_blocks = runtime, n_rows, n_blocks
        self._numbers = count()
        self._ended: list[str] = []  # Epochs whose vectors the workers may still hold.
        self._begin()

    def holds(self, V: Any) -> bool:
        return isinstance(V, BlockVectors) and V.epoch == self.epoch

    def map(self, function: Callable[..., Matrix], *arguments: Any) -> BlockVectors:
        no_rows = (np.empty((0, one.shape[1])) if isinstance(one, BlockVectors) else one for one in arguments)
        return self.compute(function(*no_rows).shape[1], function, *arguments)

    def compute(self, n_columns: int, function: Callable[..., Any], *arguments: Any) -> BlockVectors:
        """What a function makes on each block. Its arguments may also be `Here`, `Fetched` or `ForEachBlock`."""
        self._enqueue(function, arguments, number := next(self._numbers))
        return BlockVectors(self, number, n_columns)

    def update(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call a function that changes its arguments, on each block."""
        self._enqueue(function, arguments)

    def collect(self, function: Callable[..., T], *arguments: Any) -> Iterable[T]:
        self._enqueue(function, arguments, is_returned=True)
        self._awaited.append(parts := list[T]())

        def results() -> Iterator[T]:
            if not parts:
                self.run()
            if not parts:
                raise VectorsLost
            yield from parts

        return results()

    def exchange(self, function: Callable[..., list[Any]], *arguments: Any) -> BlockVectors:
        """An all-to-all exchange: the function makes a message for each block, and each gets the list of its own.

        The messages go from worker to worker. Those of exchanges that are asked for before any is used go together.
        """
        number = next(self._numbers)
        self._enqueue(_post, (Here, self.epoch, number, function, *arguments), number)
        self._posted.append(number)
        return BlockVectors(self, number, 0)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives. It is called once in each epoch, so what the workers have lost is made again."""
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])

    def free(self, V: BlockVectors) -> None:
        if self.holds(V):
            self._queue.append(_Operation(None, (), V.number))

    def is_checkpoint_due(self) -> bool:
        return self.runtime.is_cluster and (self._has_grown or time.monotonic() > self._due)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        """Time the copying of vectors out of the space. Little is lost just after, so new workers get blocks then."""
        self.run()
        began = time.monotonic()
        yield
        self._due = began + (time.monotonic() - began) / CHECKPOINT_SHARE
        if self._has_grown:
            self._end()

    def _assign(self, slots: list[Slot]) -> list[range]:
        """The blocks of each slot. They stay where they are for an epoch, which ends if one of those slots is gone."""
        if not set(self._slots) <= set(slots):
            self._end()
        usable = slots[: self.n_blocks]
        self._slots = self._slots or usable
        now, at_best = (-(-self.n_blocks // len(own)) for own in (self._slots, usable))
        self._has_grown = now >= GROWTH * at_best
        dealt = {slot: range(i, self.n_blocks, len(self._slots)) for i, slot in enumerate(self._slots)}
        return [dealt.get(slot, range(0)) for slot in slots]

    def close(self) -> None:
        self._end()
        self.runtime.forget(*self._ended)

    def _begin(self) -> None:
        self.epoch, self._step, self._has_grown = unique_name("vectors"), 0, False
        self._due = 0.0  # When the next checkpoint is.
        self._slots = []
        self._queue: list[_Operation] = []
        self._sent: list[ForEachBlock] = []
        self._awaited: list[list[Any]] = []
        self._kept: dict[Hashable, Any] = {}
        # The exchanges whose messages the queue posts, and those whose messages it receives.
        self._posted: list[int] = []
        self._arriving: list[int] = []

    def _end(self) -> None:
        self._ended.append(self.epoch)
        self._begin()

    def _enqueue(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        result: int | None = None,
        is_returned: bool = False,
    ) -> None:
        def packed(argument: Any) -> Any:
            if isinstance(argument, BlockVectors):
                if not self.holds(argument):
                    raise VectorsLost
                return _Held(argument.number)
            if isinstance(argument, ForEachBlock):
                self._sent.append(argument)
                return _Sent(len(self._sent) - 1)
            # The caller may change it before the operation runs.
            return argument.copy() if isinstance(argument, np.ndarray) else argument

        if any(self.holds(one) and one.number in self._posted for one in arguments):
            self.run()
        operation = _Operation(function, tuple(map(packed, arguments)), result, is_returned)
        self._queue.append(operation)

    def run(self) -> None:
        """Run the queue on every block."""
        if not self._queue:
            return
        epoch, queue, sent, awaited = self.epoch, self._queue, self._sent, self._awaited
        arriving, self._arriving, self._posted = self._arriving, self._posted, []
        self._sent, self._awaited = [], []
        self._queue = [_Operation(_receive, (Here, epoch, one, self.n_blocks), one) for one in self._arriving]
        fetched = {one for operation in queue for one in operation.arguments if isinstance(one, Fetched)}

        def make_calls(slots: list[Slot]) -> list[Call]:
            assigned = self._assign(slots)
            if self.epoch != epoch:
                raise VectorsLost
            return [
                Call(
                    slot,
                    _advance,
                    (epoch, self._step, queue, {block: [one[block] for one in sent] for block in blocks}),
                    [one.at(block) for one in fetched for block in blocks],
                    Mail(epoch, [_mailbox(*key) for key in product(arriving, blocks)]) if arriving else None,
                )
                for slot, blocks in zip(slots, assigned, strict=True)
                if blocks
            ]

        try:
            if self._ended:
                self.runtime.forget(*self._ended)
                self._ended.clear()
            found = {
                k: v for part in self.runtime.run_directly("vectors", make_calls) for k, v in part.items()
            }
            if len(found) < self.n_blocks:
                raise VectorsLost
        except BaseException:
            self._end()
            raise
        self._step += 1
        for number, parts in enumerate(awaited):
            parts.extend(found[block][number] for block in range(self.n_blocks))


def _advance(
    cache: WorkerCache, epoch: str, step: int, queue: list[_Operation], sent: dict[int, list[Any]]
) -> dict[int, list[Any]]:
    """Run the queue on some blocks, and return their results. A block that is not at this step is left out."""
    notes, results = cache.notes(epoch), {}
    # Values that are not finite are found and explained by the operators.
    with suppress(VectorsLost), np.errstate(over="ignore", invalid="ignore"):
        for block, own in sent.items():
            cache.check()
            if (held := notes.pop((block, step), None) if step else {}) is not None:
                results[block] = _run_on_block(Here(cache, block), queue, held, own)
                notes[block, step + 1] = held
    return results


def _run_on_block(here: Here, queue: list[_Operation], held: dict[Any, Any], sent: list[Any]) -> list[Any]:
    def unpacked(argument: Any) -> Any:
        if isinstance(argument, _Held):
            return held[argument.number]
        if isinstance(argument, _Sent):
            return sent[argument.number]
        if isinstance(argument, Fetched):
            return here.cache.fetch(*argument.at(here.block))
        return here if argument is Here else argument

    results = []
    for function, arguments, result, is_returned in queue:
        if function is None:
            del held[result]
        elif is_returned:
            results.append(function(*map(unpacked, arguments)))
        elif result is None:
            function(*map(unpacked, arguments))
        else:
            held[result] = function(*map(unpacked, arguments))
    return results


def _mailbox(number: int, block: int) -> Hashable:
    return "mail", number, block


def _post(here: Here, epoch: str, number: int, function: Callable[..., list[Any]], *arguments: Any) -> None:
    for block, message in enumerate(function(*arguments)):
        here.cache.post(epoch, _mailbox(number, block), {here.block: message})


def _receive(here: Here, epoch: str, number: int, n_blocks: int) -> list[Any]:
    (messages,) = here.cache.take(epoch, [_mailbox(number, here.block)]).values()
    if len(messages) < n_blocks:
        raise VectorsLost
    return [messages[sender] for sender in range(n_blocks)]


def _columns_of(index: tuple[slice, Any]) -> Any:
    rows, columns = index
    if rows != slice(None):
        raise IndexError("Vectors in blocks are indexed by their columns only.")
    return columns


def _get_columns(V: Matrix, columns: Any) -> Matrix:
    return V[:, columns]


def _set_columns(V: Matrix, columns: Any, value: Any) -> None:
    V[:, columns] = value
