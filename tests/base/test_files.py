"""A file is written whole or not at all, and no draft stays behind."""

import os

import pytest

from cellfuse.base.files import write_atomically


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_no_file_changes_unless_all_can_be_written(tmp_path):
    def full(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    write_atomically({tmp_path / "a": b"old", tmp_path / "b": lambda file: file.write(b"older")})
    with pytest.raises(OSError, match="No space") as raised:
        write_atomically({tmp_path / "a": b"new", tmp_path / "b": full})
    assert raised.value.filename == str(tmp_path / "b")
    assert contents(tmp_path) == {"a": b"old", "b": b"older"}


def test_the_first_writer_wins_without_overwrite(tmp_path):
    write_atomically({tmp_path / "key": b"first"}, private=True, overwrite=False)
    with pytest.raises(FileExistsError):
        write_atomically({tmp_path / "key": b"second"}, private=True, overwrite=False)
    assert contents(tmp_path) == {"key": b"first"}
    assert os.name != "posix" or not (tmp_path / "key").stat().st_mode & 0o077


def test_the_longest_file_name_can_be_written(tmp_path):
    write_atomically({tmp_path / ("n" * 255): b"x"})
    assert contents(tmp_path) == {"n" * 255: b"x"}
