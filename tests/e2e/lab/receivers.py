"""A SIEM's receivers: real rsyslog over TLS, and an OTLP route for the origin."""

import json

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from tests.e2e.lab import network as net
from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import accepts

RSYSLOG = """
global(DefaultNetstreamDriver="ossl" DefaultNetstreamDriverCAFile="{roots}" workDirectory="{home}"
       DefaultNetstreamDriverCertFile="{home}/siem.pem" DefaultNetstreamDriverKeyFile="{home}/siem.pem")
module(load="imtcp" StreamDriver.Mode="1" StreamDriver.AuthMode="{mode}")
input(type="imtcp" port="6514")
template(name="record" type="string" string="%msg%\\n")
if $app-name == "dsh-egress" then action(type="omfile" file="{output}" template="record")
"""


class Rsyslog:
    def __init__(self, account, network, ca, name="siem.test", mode="anon"):
        self._account, self._network, self.output = account, network, account.work / "received.jsonl"
        account.write("siem.pem", ca.issue_cert(name).private_key_and_cert_chain_pem.bytes())
        text = RSYSLOG.format(roots=account.env["SSL_CERT_FILE"], home=account.home, output=self.output, mode=mode)
        self._config = account.write("rsyslog.conf", text)

    def start(self):
        self.process = self._account.spawn(*self._network.enter_world, "rsyslogd", "-n", "-iNONE", "-f", self._config)
        eventually(lambda: accepts(6514, net.PUBLIC))

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def records(self):
        return [json.loads(line) for line in self.output.read_bytes().split(b"\n")[:-1]] if self.output.exists() else []


class Otlp:
    def __init__(self, origin):
        self.status, self.entries, self.before_answer = 200, [], lambda: None
        origin.routes["/v1/logs"] = self._route

    def _route(self, handler):
        self.before_answer()
        if self.status == 200:
            export = ExportLogsServiceRequest.FromString(bytes(handler.seen.body))
            self.entries += [
                entry for logs in export.resource_logs for scope in logs.scope_logs for entry in scope.log_records
            ]
        handler.reply(status=self.status)

    def records(self):
        return [json.loads(entry.body.string_value) for entry in self.entries]
