"""A mock of the model API that has DSH run some commands, one to a turn, and then finish."""

import json

ANSWER = "All done, says the mock."


def scripted_model(commands, answer=ANSWER):
    """A command may be a function of what the last one printed."""

    def command(request, turn):
        printed = [str(message["content"]) for message in request["messages"] if message["role"] == "tool"]
        return commands[turn](printed[-1]) if callable(commands[turn]) else commands[turn]

    def route(handler):
        request = json.loads(handler.seen.body)
        turn = sum(message["role"] == "tool" for message in request["messages"])
        if "tools" not in request:
            delta, finish = {"content": "A title"}, "stop"
        elif turn < len(commands):
            call = {"name": "bash", "arguments": json.dumps({"command": command(request, turn), "description": "step"})}
            delta, finish = (
                {"tool_calls": [{"index": 0, "id": f"c{turn}", "type": "function", "function": call}]},
                "tool_calls",
            )
        else:
            delta, finish = {"content": answer}, "stop"
        handler.start_events()
        for choice in ({"delta": delta, "finish_reason": None}, {"delta": {}, "finish_reason": finish}):
            handler.chunk(f"data: {json.dumps({'choices': [{'index': 0} | choice]})}\n\n".encode())
        handler.chunk(b"data: [DONE]\n\n")
        handler.chunk(b"")

    return route


def tool_results(origin):
    """What the model was shown in the end."""
    bodies = [json.loads(r.body) for r in origin.requests if r.complete and r.path.endswith("/chat/completions")]
    longest = max((body["messages"] for body in bodies), key=len, default=[])
    return [str(message["content"]) for message in longest if message["role"] == "tool"]
