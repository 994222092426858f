"""The cache's permissions, keys, eviction and leases."""

import os
import pickle
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support import make_video, write_file

from dgseg import DgsegError
from dgseg.data.cache import CacheLease, compute_cache_key, evict_entries, write_cache_file
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.progress import DEFAULT_PROGRESS

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DGSEG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def video(tmp_path):
    make_video(tmp_path / "video.mp4", [0, 40, 80])
    return tmp_path / "video.mp4"


def open_frames(video):
    return UnlabelledSet.open([video], None, DEFAULT_PROGRESS)


def set_age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def write_entry(name, age_days, lease=None):
    """Write an entry of 1,000 bytes. Without `lease`, it is released on return."""
    directory = (lease or CacheLease()).open_entry("frames", compute_cache_key(name))
    write_cache_file(directory / "0.jpg", bytes(1000))
    set_age(directory, age_days)
    return directory


@posix_only
def test_cache_files_are_private(cache_directory, video, source):
    previous_umask = os.umask(0)
    try:
        frames = open_frames(video)
        compute_dataset_stats(open_dataset(source))
    finally:
        os.umask(previous_umask)
    paths = [cache_directory, *cache_directory.rglob("*")]
    assert set(frames.files) <= set(paths) and any(path.parent.name == "checks" for path in paths)
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths} == {(True, 0o700), (False, 0o600)}


def test_frame_cache_is_keyed_by_content(tmp_path, video):
    files = open_frames(video).files
    set_age(video, 1)
    assert open_frames(video).files == open_frames(shutil.copy(video, tmp_path / "copy.mp4")).files == files
    make_video(video, [0, 40])
    assert not set(open_frames(video).files) & set(files)


def test_cached_frame_is_readable_after_concurrent_rewrite(video):
    frames = open_frames(video)
    expected = frames.read(1)
    write_cache_file(frames.files[1], frames.files[1].read_bytes())
    assert np.array_equal(pickle.loads(pickle.dumps(frames)).read(1), expected)


def test_evict_entries_deletes_least_recently_used_above_limit(monkeypatch):
    lease = CacheLease()
    entries = [write_entry("leased", 4, lease), *(write_entry(age, age) for age in (3, 2, 1))]
    monkeypatch.setenv("DGSEG_CACHE_GB", "2.5e-6")
    evict_entries()
    assert [entry.exists() for entry in entries] == [True, False, False, True]


def test_evict_entries_deletes_expired_entries():
    entries = [write_entry(age, age) for age in (15, 13)]
    evict_entries()
    assert [entry.exists() for entry in entries] == [False, True]


def test_evict_entries_keeps_frames_until_their_set_is_released(video, monkeypatch):
    monkeypatch.setenv("DGSEG_CACHE_GB", "0")
    frames = open_frames(video).subsample(2)
    evict_entries()
    assert frames.read(1).shape == (49, 65, 3)
    directory = frames.files[0].parent
    del frames
    evict_entries()
    assert not directory.exists()


@pytest.mark.slow
def test_lease_of_another_process_lasts_until_it_is_killed(monkeypatch):
    entry = write_entry("shared", 0)
    monkeypatch.setenv("DGSEG_CACHE_GB", "0")
    program = (
        "from dgseg.data.cache import CacheLease; lease = CacheLease(); "
        f"lease.open_entry('frames', '{entry.name}'); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        evict_entries()
        assert (entry / "0.jpg").exists()
        job.kill()
    evict_entries()
    assert not entry.exists()


@posix_only
def test_evict_entries_protects_and_expires_legacy_entries(cache_directory):
    recent, expired, foreign = (cache_directory / "frames" / (digit * 32) for digit in "abc")
    for directory, name, age in ((recent, "0.jpg", 1), (expired, "0.jpg", 15), (foreign, "notes.txt", 15)):
        write_file(directory / name, "content")
        directory.chmod(0o755)
        set_age(directory, age)
    evict_entries()
    assert not expired.exists()
    assert [directory.stat().st_mode & 0o777 for directory in (recent, foreign)] == [0o700, 0o755]


def test_evict_entries_rejects_invalid_limit(monkeypatch):
    monkeypatch.setenv("DGSEG_CACHE_GB", "ten")
    with pytest.raises(DgsegError, match="DGSEG_CACHE_GB is 'ten'"):
        evict_entries()
