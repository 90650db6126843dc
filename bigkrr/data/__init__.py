"""From any source to checked rows.

Numbers that an estimator is given become a `dataset.Dataset`. A job's files take these steps:

1. `files.finding` lists them, and `files.opening` opens them as one table, or as arrays.
2. A table (`tables`) gives batches of cells, and `tables.column_reader` turns a column's cells into *values*:
   numbers, seconds or the codes of levels.
3. At fit, `training` stages the values, holds rows out, and chooses an encoding.
4. The `encoding` turns values into features, at fit and at predict.
5. `files.writing` writes the predictions.
"""
