import pytest

from bigkrr import StorageError
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import require_replaceable


@pytest.mark.parametrize("kind", [PermissionError, RuntimeError])
def test_an_error_that_quotes_credentials_loses_them(kind):
    options = {
        "key": "AKIA-1234",
        "client_kwargs": {"aws_session_token": "t0ken-5678", "region_name": "north"},
    }
    folder = Folder("s3://me:hush@bucket/work", options)
    with pytest.raises(StorageError) as failure, folder.explaining("read"):
        raise kind("AKIA-1234 with t0ken-5678 refused in north by https://host/x?Signature=abcd")
    assert str(failure.value).rstrip(".") == (
        "Cannot read s3://bucket/work: *** with *** refused in north by https://host/x"
    )


def test_what_a_killed_save_left_behind_may_be_replaced_and_nothing_else(tmp_path):
    (tmp_path / "arrays-0123456789ab").mkdir()
    require_replaceable(Folder(tmp_path), "model")
    (tmp_path / "arrays-of-mine").mkdir()
    with pytest.raises(ValueError, match="left as it is"):
        require_replaceable(Folder(tmp_path), "model")


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("sftp://me:p@ss@host:22/a", "sftp://me@host:22/a"),
        ("sftp://me@work:hush@host/a@b", "sftp://me@work@host/a@b"),
        ("ftp://me@host/a", "ftp://me@host/a"),
        ("https://token@host/a?signature=1", "https://host/a"),
        ("s3://key:secret@bucket/a", "s3://bucket/a"),
    ],
)
def test_only_the_user_of_a_login_is_kept(url, kept):
    assert Folder(url).reopenable == kept
