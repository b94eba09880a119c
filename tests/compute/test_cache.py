import hashlib

from pgcidl.compute import cache


def test_the_hash_of_a_link_that_moves_meanwhile_is_not_remembered(tmp_path, monkeypatch):
    first, second, link = tmp_path / "first.svs", tmp_path / "second.svs", tmp_path / "a.svs"
    first.write_bytes(b"1" * 2**20)
    second.write_bytes(b"2" * 2**20)
    link.symlink_to(first)
    file_hash = cache._file_hash

    def after_moving(path):
        link.unlink()
        link.symlink_to(second)
        return file_hash(path)

    monkeypatch.setattr(cache, "_file_hash", after_moving)
    store = cache.Cache(tmp_path)
    store.content_hash(link)
    assert store.content_hash(first) == hashlib.sha256(first.read_bytes()).hexdigest()
