"""Remote folders are read as local ones are, and as they are now."""

import gzip
import io
import zipfile

import boto3
import numpy as np
import pytest
import zarr
from deltalake import write_deltalake
from numpy.testing import assert_array_equal

from tests.cluster.sftp import sftp_server
from tests.reading import make_frame, rows_read
from tests.tables import write


@pytest.fixture
def put(s3):
    other = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=s3["endpoint_url"],
        aws_access_key_id=s3["key"],
        aws_secret_access_key=s3["secret"],
    )
    return lambda key, content: other.put_object(Bucket="bucket", Key=key, Body=content)


def csv(n):
    return make_frame(n).to_csv(index=False).encode()


@pytest.mark.parametrize("end", ["/*.csv", "/**", "", "/0.csv"])
def test_added_and_rewritten_files(s3, put, tmp_path, end):
    def count():
        return len(rows_read(f"s3://bucket/{tmp_path.name}{end}", target="y", storage_options=s3))

    put(f"{tmp_path.name}/0.csv", csv(10))
    rows_read(f"s3://bucket/{tmp_path.name}/*", target="y", storage_options=s3)
    assert count() == 10
    put(f"{tmp_path.name}/0.csv", csv(30))
    put(f"{tmp_path.name}/1.csv", csv(5))
    assert count() == (30 if end == "/0.csv" else 35)


def test_a_rewritten_archive_in_a_chained_url(s3, put):
    for n in (10, 30):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            archive.writestr("t.csv", csv(n))
        put("chained/t.zip", content.getvalue())
        url = "zip://t.csv::s3://bucket/chained/t.zip"
        assert len(rows_read(url, target="y", storage_options={"s3": s3})) == n
        rows_read("s3://bucket/chained/*", target="y", storage_options=s3)


def test_a_member_added_to_a_zarr_group(s3, put, tmp_path):
    group = zarr.open_group(tmp_path)
    group["X"] = np.eye(4)
    for target in ("y", "z"):
        group[target] = np.ones(4)
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            put(f"growing/{path.relative_to(tmp_path)}", path.read_bytes())
        assert len(rows_read("s3://bucket/growing", target=target, storage_options=s3)) == 4


def test_folders_and_stores_over_s3_and_sftp(s3, put, tmp_path):
    frame, root = make_frame().assign(year=[2020] * 6 + [2021] * 6), tmp_path / "root"
    for rows in (frame[::-1], frame):
        write_deltalake(root / "delta", rows, partition_by="year", mode="overwrite")
    for year, rows in frame.groupby("year"):
        write(root, gzip.compress(rows.drop(columns="year").to_csv().encode()), f"csv/year={year}/0.part")
    zarr.save_group(root / "zarr", X=frame[["a", "b", "year"]].to_numpy(), y=frame.y.to_numpy())
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        put(f"remote/{path.relative_to(root)}", path.read_bytes())
    with sftp_server(root) as sftp:
        for url, options in (("s3://bucket/remote", s3), sftp):
            for name in ("delta", "delta/**/*.parquet", "csv", "zarr"):
                found = rows_read(f"{url}/{name}", target="y", storage_options=options)
                assert_array_equal(found, frame[["a", "b", "year"]])
