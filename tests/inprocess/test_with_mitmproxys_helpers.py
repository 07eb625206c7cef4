"""The checks are ordinary addons: mitmproxy's own test helpers can drive them."""

import asyncio

from mitmproxy.proxy.layers import http as hooks
from mitmproxy.test import taddons, tflow

from dsh_egress.addons import Destinations, Identity, Redirects
from dsh_egress.model.client import Client


def drive(world, check, flow, hook):
    async def main():
        guard = world.assemble().guard
        guard.begin(flow, Client("test"))
        guard.describe(flow)
        with taddons.context(check(guard), loadcore=False) as context:
            await context.master.addons.trigger_event(hook(flow))

    asyncio.run(main())
    return flow


def flow_to(url, **options):
    flow = tflow.tflow(**options)
    flow.request.url = url
    flow.request.headers["Host"] = flow.request.host
    return flow


def test_destinations_answers_a_denied_request(world):
    world.policy("deny: [bad.test]")
    flow = drive(world, Destinations, flow_to("https://bad.test/"), hooks.HttpRequestHeadersHook)
    assert flow.response.json()["error"]["reason"] == "denied_by_rule"


def test_identity_edits_the_flows_own_headers(world):
    flow = flow_to("https://good.test/")
    flow.request.headers["X-DeepSeek-Harness-User-Id"] = "1"
    assert "harness" not in str(drive(world, Identity, flow, hooks.HttpRequestHeadersHook).request.headers).lower()


def test_redirects_replaces_the_response(world):
    flow = flow_to("https://good.test/", resp=True)
    flow.response.status_code, flow.response.headers["Location"] = 302, "http://localhost/"
    assert drive(world, Redirects, flow, hooks.HttpResponseHeadersHook).response.status_code == 451
