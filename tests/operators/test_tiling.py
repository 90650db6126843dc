from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bigkrr.operators.tiles.tiling import Tiling
from bigkrr.rows.blocks import Partition

tilings = st.builds(Tiling.even, st.integers(1, 300), st.integers(7, 80)) | st.builds(
    lambda cuts: Tiling(Partition(100, (0, *sorted(cuts)))), st.sets(st.integers(1, 99), max_size=12)
)


@given(tilings, st.lists(st.floats(0, 1), max_size=9))
def test_stretches_cover_each_tile_once(tiling, cuts):
    found = []
    for stretch in pairwise([0, *sorted(cuts), 1]):
        tiles = list(tiling.tiles(stretch))
        assert tiling.blocks(stretch) == sorted({block for tile in tiles for block in tile})
        found += tiles
    assert sorted(found) == list(zip(*np.triu_indices(tiling.n_blocks), strict=True))


@given(tilings, st.floats(0, 1))
def test_the_stored_share_is_exact(tiling, share):
    count = round(share * tiling.n_tiles)
    assert sum(tiling.is_among(count, *tile) for tile in tiling.tiles()) == count


def test_a_machine_touches_few_of_ten_million_rows():
    tiling = Tiling.even(10_000_000, 4096)
    touched = [len(tiling.blocks(stretch)) for stretch in pairwise(np.linspace(0, 1, 65))]
    assert sum(touched) < 0.25 * 64 * tiling.n_blocks
