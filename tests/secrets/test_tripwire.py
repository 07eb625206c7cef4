import asyncio
import base64
import gzip
import json
import random
import string
import zlib
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dsh_egress.secrets.redaction import redact
from dsh_egress.secrets.secret import Secret
from dsh_egress.secrets.tripwire import Tripwire
from dsh_egress.secrets.upload import UploadScanner


def made_up(seed, size):
    return "".join(
        random.Random(seed).choices(string.ascii_letters * 2 + string.digits + '+/=-_%\\"é', k=size)
    ).encode()


SECRETS = st.builds(made_up, st.integers(0, 10**6), st.integers(24, 200))
NOISE = st.binary(max_size=30) | st.sampled_from([b"%", b"\\", b"%2", b"\\u00", b" " * 3000])
ENCODINGS = {
    "raw": lambda data: data,
    "percent": lambda data: quote(data, safe="").encode(),
    "all percent": lambda data: b"".join(b"%%%02x" % byte for byte in data),
    "JSON": lambda data: json.dumps(data.decode(errors="replace")).replace("/", "\\/").encode(),
    "hex": lambda data: data.hex().encode(),
    "spaced hex": lambda data: data.hex(" ").upper().encode(),
    "base64": base64.b64encode,
    "URL base64": base64.urlsafe_b64encode,
    "wrapped base64": lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
    "wrapped base64 in JSON": lambda data: json.dumps(base64.encodebytes(data).decode()).encode(),
    "wrapped base64 in a form": lambda data: quote(base64.encodebytes(data), safe="").encode(),
}


def wire(value):
    return Tripwire([Secret(value, "~/file")])


def redacted(tripwire, body):
    return redact(body, [(hit.start, hit.end, hit.secret.source) for hit in tripwire.find(body)])[0]


def streamed(tripwire, data, cuts, coding=""):
    """What left, and whether the upload was cut."""

    async def send():
        scanner, sent = UploadScanner(tripwire, coding, None, LookupError), b""
        bounds = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
        try:
            for at in range(1, len(bounds)):
                sent += await scanner.feed(data[bounds[at - 1] : bounds[at]], at == len(bounds) - 1)
        except LookupError:
            return sent, True
        return sent, False

    return asyncio.run(send())


CUTS = st.lists(st.integers(0, 10**4), max_size=8)


@example(made_up(2582, 180), b"", b"A", "percent", [])
@example(made_up(16145, 30), b"%0", b"", "percent", [])
@example(made_up(196173, 43), b"\\", b"", "percent", [55])
@example(made_up(296, 24), b"", b"A", "raw", [])
@example(made_up(57, 24), b"", b"", "all percent", [])
@example(made_up(57, 24), b"%0", b"", "raw", [])
@given(SECRETS, NOISE, NOISE, st.sampled_from(list(ENCODINGS)), CUTS)
def test_secret_is_found_in_every_encoding_across_any_chunks(secret, before, after, name, cuts):
    data = ENCODINGS[name](before + secret + after)
    sent, cut = streamed(wire(secret), data, cuts)
    assert cut
    assert streamed(wire(secret), gzip.compress(data), cuts, "gzip") == (b"", True)
    # Leading punctuation is not searched for, and base64 shares a character with its neighbour.
    lead = len(secret) - len(secret.lstrip('+/=-_%\\"é'.encode()))
    assert len(sent) <= len(ENCODINGS[name](before + secret[: lead + 3]))


PARTS_OF_ESCAPES = st.lists(
    st.sampled_from(b"% %25 \\ \\u \\u00 u 0 00 2 5 25 41 5C 6e F A n t / x".split()), max_size=4
).map(b"".join)


@example([b"\\u", b"0025", b"", b"", b""])
@example([b"%", b"41\\u0041", b"", b"", b""])
@example([b"%", b"255Cn", b"", b"", b""])
@example([b"", b"", b"", b"%F", b"A"])
@given(st.lists(PARTS_OF_ESCAPES, min_size=5, max_size=5))
def test_secret_is_found_whatever_escapes_it_forms_with_its_neighbours(parts):
    before, start, middle, end, after = parts
    secret = start + b"Kd83hfL2/0sP" + middle + b"q7ZxmWj9Gv" + end
    tripwire = wire(secret)
    assert [name for name, encode in ENCODINGS.items() if not tripwire.secret_in(encode(before + secret + after))] == []


@given(st.integers(0, 10**6), st.integers(0, 40))
def test_no_byte_of_a_plain_secret_leaves_wherever_the_chunk_ends(seed, at):
    secret = random.Random(seed).randbytes(20).hex().encode()
    sent, cut = streamed(wire(secret), b"token = " + secret, [8 + at])
    assert (cut, b"token = ".startswith(sent)) == (True, True)


@given(SECRETS, st.binary(), CUTS)
def test_other_bytes_pass_unchanged_even_beside_most_of_a_secret(secret, noise, cuts):
    data = noise + secret[: len(secret) // 2] + b"0000" + secret[len(secret) // 2 :] + b"%4"
    assert streamed(wire(secret), data, cuts) == (data, False)


@pytest.mark.parametrize("at", [0, 1, 10, -1])
def test_one_different_character_is_not_the_secret(at):
    secret = bytearray(b"ntr9Kd83hfL20sPq7Zxmn")
    tripwire = wire(bytes(secret))
    secret[at] = ord("t" if at in (0, -1) else "r")
    assert tripwire.secret_in(bytes(secret)) is None


@pytest.mark.parametrize("value", [b"hunter2", b"password1234567", b"x" * 40, b"----------------a"])
def test_value_that_could_occur_by_chance_is_not_learned(value):
    assert not wire(value)


def test_secret_of_only_common_letters_is_found():
    assert wire(b"almost-silent-mountain").secret_in(b'{"a": "almost-silent-mountain\\n"}').source == "~/file"


def test_password_made_of_words_does_not_match_ordinary_text():
    tripwire = wire(b"Internal-Server-Error")
    assert tripwire.secret_in(b"class InternalServerError: 500 Internal Server Error") is None
    assert tripwire.secret_in(base64.b64encode(b"me:Internal-Server-Error"))


@given(
    st.text(st.sampled_from('k#9$Lp!2@xQ&7*zM%"/'), min_size=16, max_size=16), st.sampled_from(list(ENCODINGS)), CUTS
)
def test_password_that_is_mostly_symbols_is_found_in_every_encoding(password, name, cuts):
    secret = b"a#$&*!" + password.encode()
    assert streamed(wire(secret), ENCODINGS[name](b"is " + secret + b" now"), cuts)[1]


@given(st.integers(0, 10**6), st.integers(0, 5), st.sampled_from(["hex", "base64"]), st.sampled_from(["hex", "base64"]))
def test_token_is_found_under_two_encodings(seed, padding, inner, outer):
    secret = made_up(seed, 40)
    assert wire(secret).secret_in(ENCODINGS[outer](b"-" * padding + ENCODINGS[inner](b" " * padding + secret)))


def aws_chunked(data, size):
    parts = [data[at : at + size] for at in range(0, len(data), size)]
    framed = b"".join(b"%x;chunk-signature=%s\r\n%s\r\n" % (len(part), b"ab" * 32, part) for part in [*parts, b""])
    return framed + b"x-amz-checksum-crc32:AAAA\r\n\r\n"


@pytest.mark.parametrize(
    ("coding", "encode"),
    [
        ("aws-chunked", lambda data: aws_chunked(data, 25)),
        ("gzip,aws-chunked", lambda data: aws_chunked(gzip.compress(data), 25)),
        ("aws-chunked,gzip", lambda data: aws_chunked(gzip.compress(data), 25)),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("gzip", lambda data: gzip.compress(data) + bytes(512)),
        ("gzip", lambda data: data),
    ],
)
@given(cuts=CUTS)
def test_upload_is_read_through_its_coding_and_otherwise_arrives_as_sent(coding, encode, cuts):
    secret = made_up(1, 40)
    assert streamed(wire(secret), encode(b"text " + secret), cuts, coding)[1]
    harmless = encode(b"text " * 20)
    assert streamed(wire(secret), harmless, cuts, coding) == (harmless, False)


def test_secret_across_a_block_boundary_is_found():
    secret = made_up(1, 40)
    assert all(wire(secret).secret_in(b" " * ((1 << 18) - back) + secret) for back in (0, 1, 20, 39))


@example(made_up(180982, 113), ["", "", ""], "raw", False)
@example(made_up(2882, 24), ["", "", ""], "raw", False)
@example(b"\\tKd83hfL20sPq7ZxmWj9Gv", ["", "", ""], "raw", False)
@example(made_up(102, 58), ["", "%", ""], "wrapped base64", False)
@example(made_up(100, 24), ["", "\\", ""], "percent", False)
@given(
    SECRETS,
    st.lists(st.text(st.sampled_from('ab\\"\n\b😀é%u0'), max_size=5), min_size=3, max_size=3),
    st.sampled_from(list(ENCODINGS)),
    st.booleans(),
)
def test_redacted_request_is_valid_json_without_the_secret(secret, around, name, ascii_only):
    tripwire, spelled = wire(secret), ENCODINGS[name](secret).decode()
    document = {
        "a": around[0],
        "text": f"keep {around[1]}{spelled}{around[2]} keep",
        "twice": [spelled + spelled],
        "n": 1,
    }
    body = json.dumps(document, ensure_ascii=ascii_only).encode()
    cleaned = redacted(tripwire, body)
    result = json.loads(cleaned)
    assert (result["a"], result["n"], result["text"][:5], result["text"][-5:]) == (around[0], 1, "keep ", " keep")
    assert "[secret from ~/file removed by dsh-egress]" in result["text"]
    assert tripwire.secret_in(cleaned) is None


def test_secret_split_between_two_strings_is_marked_in_both():
    tripwire, body = wire(b"abc4efgh7j01x34y6789"), b'["x abc4efgh7j", "01x34y6789 y"]'
    first, second = json.loads(redacted(tripwire, body))
    assert (first[:9], second[-3:], "01x3" in second) == ("x [secret", "] y", False)


@pytest.mark.parametrize("size", [100, 16_384, 300_000])
def test_piece_of_any_size_keeps_only_the_start_of_a_secret_once_the_client_pauses(size):
    secret = b"pw-9d2c4b6a8e1f3057c8b7a6d5"

    async def send(ending):
        scanner = UploadScanner(wire(secret), "", None, LookupError)
        sent = await scanner.feed(b"." * size + ending, False)
        return sent + scanner.release() if scanner.holds_by_chance else sent

    assert asyncio.run(send(secret[:2])) == b"." * size + secret[:2]
    assert asyncio.run(send(secret[:14])) == b"." * size
