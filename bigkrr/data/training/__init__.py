"""From a table or a matrix to a `TrainingSet`: encoded rows, and the encoding that was chosen for them.

Begin at `from_table.learn_table`, or at `from_arrays.learn_arrays`. For a table, these follow in order:

1. `scanning` reads its values once, and `pieces` does so in parallel.
2. `sampling` holds rows out, and `moments` measures the columns of the others.
3. `identifiers`, `missing_codes` and `levels` find what is no feature, no value, or one level spelled twice.
4. `enriching` chooses further features, with `level_effects` and `tails`.

`reusing` keeps an earlier model's encoding instead, where that loses nothing.
"""
