import pytest

from flownb.db.cipher import Cipher, Tampered

SALT = b"0123456789abcdef"


def test_a_value_comes_back_and_never_looks_the_same_twice():
    cipher = Cipher("open sesame", SALT)
    first, second = cipher.seal(b"salary", b"row 1"), cipher.seal(b"salary", b"row 1")
    assert first != second
    assert b"salary" not in first
    assert Cipher("open sesame", SALT).open(first, b"row 1") == b"salary"


def test_a_value_too_large_for_one_call_has_the_same_format(monkeypatch):
    cipher = Cipher("open sesame", SALT)
    at_once = cipher.seal(b"salary", b"row 1")
    with monkeypatch.context() as patch:
        patch.setattr("flownb.db.cipher.MAX_ONE_SHOT_BYTES", 0)
        streamed = cipher.seal(b"salary", b"row 1")
        assert cipher.open(at_once, b"row 1") == b"salary"
    assert cipher.open(streamed, b"row 1") == b"salary"


@pytest.mark.parametrize("at_once", [0, 100])
def test_any_changed_or_missing_byte_is_noticed(at_once, monkeypatch):
    monkeypatch.setattr("flownb.db.cipher.MAX_ONE_SHOT_BYTES", at_once)
    cipher = Cipher("open sesame", SALT)
    sealed = cipher.seal(b"salary", b"row 1")
    for at in range(len(sealed)):
        for damaged in sealed[:at], sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :]:
            with pytest.raises(Tampered):
                cipher.open(damaged, b"row 1")


@pytest.mark.parametrize(
    ("secret", "salt", "context"),
    [("other", SALT, b"row 1"), ("open sesame", SALT[::-1], b"row 1"), ("open sesame", SALT, b"2")],
)
def test_another_secret_salt_or_place_does_not_open_it(secret, salt, context):
    sealed = Cipher("open sesame", SALT).seal(b"salary", b"row 1")
    with pytest.raises(Tampered):
        Cipher(secret, salt).open(sealed, context)


def test_a_digest_depends_on_the_data_and_the_secret():
    mine, other = Cipher("open sesame", SALT), Cipher("other", SALT)
    assert mine.digest(b"a") == mine.digest(b"a")
    assert len({mine.digest(b"a"), mine.digest(b"b"), other.digest(b"a")}) == 3
