import os
import shutil

import pytest

from qtool import InputError
from qtool.storage.cache import cache_key, fetch, keep


@pytest.fixture
def cache(measurement_cache, tmp_path):
    """Keeps and fetches 100 copies of a letter, under that letter."""

    class Cache:
        @staticmethod
        def keep(letter):
            (tmp_path / "given").write_text(letter * 100)
            keep(cache_key(letter), tmp_path / "given")

        @staticmethod
        def has(letter):
            found = fetch(cache_key(letter), tmp_path / "found")
            assert not found or (tmp_path / "found").read_text() == letter * 100
            return found

    return Cache


def test_the_least_recently_used_entry_goes_first(cache, measurement_cache, monkeypatch):
    monkeypatch.setenv("QTOOL_CACHE_SIZE", "250B")
    for age, letter in enumerate("ab", 1):
        cache.keep(letter)
        os.utime(next(measurement_cache.glob(f"{cache_key(letter)}.*")), (age, age))
    assert cache.has("a")
    cache.keep("c")
    assert [cache.has(letter) for letter in "abc"] == [True, False, True]


def test_a_file_above_the_limit_evicts_nothing(cache, monkeypatch):
    cache.keep("a")
    monkeypatch.setenv("QTOOL_CACHE_SIZE", "99B")
    cache.keep("b")
    assert (cache.has("a"), cache.has("b")) == (True, False)


def test_a_size_of_zero_turns_the_cache_off(cache, monkeypatch):
    cache.keep("a")
    monkeypatch.setenv("QTOOL_CACHE_SIZE", "0")
    assert not cache.has("a")


def test_a_damaged_entry_is_dropped(cache, measurement_cache):
    cache.keep("a")
    next(measurement_cache.iterdir()).write_text("a" * 99 + "b")
    assert not cache.has("a")
    assert not any(measurement_cache.iterdir())


def test_a_cache_that_cannot_be_written_is_no_error(cache, measurement_cache):
    shutil.rmtree(measurement_cache.parent)
    measurement_cache.parent.write_text("a file, where a folder is needed")
    cache.keep("a")
    assert not cache.has("a")


def test_only_the_user_can_read_the_cache(cache, measurement_cache):
    cache.keep("a")
    assert measurement_cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("size", ["lots", "-1GB", "10 parsecs"])
def test_a_bad_size_is_refused_by_name(size, cache, monkeypatch):
    monkeypatch.setenv("QTOOL_CACHE_SIZE", size)
    with pytest.raises(InputError, match="QTOOL_CACHE_SIZE"):
        cache.has("a")
