import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.secrets.redaction import redact
from dsh_egress.secrets.restoration import Restorer
from dsh_egress.secrets.secret import Secret
from dsh_egress.secrets.tripwire import Tripwire

FILE = 'A=Kd83hfL20sPq7ZxmWj9Gv\nB=k#9$Lp!2@"Q&7*zM\nC=[1]\n'
TRIPWIRE = Tripwire(Secret(line[2:].encode(), ".env") for line in FILE.splitlines()[:2])
EVENTS = {
    "OpenAI": lambda piece: {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": piece}}]}}]},
    "Anthropic": lambda piece: {"delta": {"partial_json": piece}},
    "Responses": lambda piece: {"type": "response.function_call_arguments.delta", "delta": piece},
}
CUTS = st.lists(st.integers(0, 3000), max_size=12)


def as_the_model_sees_it():
    body = json.dumps(FILE).encode()
    redacted, originals = redact(body, [(hit.start, hit.end, hit.secret.source) for hit in TRIPWIRE.find(body)])
    return json.loads(redacted), originals


def pieces(data, cuts):
    bounds = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(bounds)]


def innermost(value):
    while not isinstance(value, str):
        value = list(value.values())[-1] if isinstance(value, dict) else value[0]
    return value


@given(st.sampled_from(list(EVENTS)), CUTS, CUTS)
def test_file_that_the_model_writes_back_has_its_real_values(style, token_cuts, packet_cuts):
    seen, originals = as_the_model_sees_it()
    assert "Kd83" not in seen
    events = [EVENTS[style](piece) for piece in pieces(json.dumps({"content": seen}), token_cuts)]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + b"data: [DONE]\n\n"
    restorer = Restorer(originals, is_event_stream=True)
    *lines, last = b"".join(map(restorer.feed, [*pieces(stream, packet_cuts), b""])).decode().split("\n\n")[:-1]
    assert (len(lines), last) == (len(events), "data: [DONE]")
    assert json.loads("".join(innermost(json.loads(line[6:])) for line in lines)) == {"content": FILE}


def test_whole_response_is_restored_in_its_tool_calls_and_not_in_its_prose():
    seen, originals = as_the_model_sees_it()
    restorer = Restorer(originals, is_event_stream=False)
    body = json.dumps({"content": [{"text": seen}, {"input": {"file": seen}}]}, indent=1).encode()
    assert json.loads(restorer.feed(body) + restorer.feed(b"")) == {
        "content": [{"text": seen}, {"input": {"file": FILE}}]
    }


def test_event_without_a_marker_passes_at_once_byte_for_byte():
    event = b'data: { "arguments" : "a[0] \\u00e9" }\r\n\r\n'
    assert Restorer(as_the_model_sees_it()[1], is_event_stream=True).feed(event) == event
