"""Cloud credentials. Their files are hidden, not copied, so these readers only teach the tripwire."""

import re

from dsh_egress.secrets.findings import Findings
from dsh_egress.secrets.formats.text import json_strings
from dsh_egress.secrets.secret import ANY_PATH, Service
from dsh_egress.secrets.services import AWS, services

_GOOGLE = ("oauth2.googleapis.com", "www.googleapis.com", "accounts.google.com", "sts.googleapis.com")
_GOOGLE_TOKEN_PATHS = ("/token", "/revoke", "/oauth2/v4/token", "/o/oauth2/token", "/v1/token", "/v1/oauthtoken")
_AZURE_LOGIN = ("login.microsoftonline.com", "login.microsoftonline.us", "login.chinacloudapi.cn")
_AZURE = ("**.azure.com", "**.azure.net", "**.windows.net", "**.microsoft.com", "**.visualstudio.com")


def aws_services(found: Findings) -> tuple[Service, ...]:
    config = found.path.with_name("config")
    endpoints = [value for name, value in found.context.environ.items() if name.startswith("AWS_ENDPOINT_URL")]
    if config.is_file():
        endpoints += re.findall(r"endpoint_url\s*=\s*(\S+)", config.read_text("utf-8-sig", "replace"))
    return services(*AWS, *endpoints)


def aws(text: str, found: Findings) -> str:
    for name, value in re.findall(r"(?im)^\s*aws_(secret_access_key|se\w+_token)\s*[=:]\s*(\S+)", text):
        # The secret key signs requests and is itself never sent.
        found.watch(value, aws_services(found) if name.lower().endswith("token") else ())
    return ""


def aws_cache(text: str, found: Findings) -> str:
    """The caches of `aws sso login`, `aws login` and assumed roles."""
    for value in json_strings(text, "[Ss]ecretAccessKey|dpopKey"):
        found.watch(value)
    for value in json_strings(text, "[Ss]essionToken|accessToken|idToken"):
        found.watch(value, aws_services(found))
    logins = [f"oidc.{region}.{domain.lstrip('*.')}" for region in json_strings(text, "region") for domain in AWS]
    paths = ("/token", "/v1/token", "/device_authorization")
    for value in json_strings(text, "refreshToken|clientSecret"):
        found.watch(value, services(*logins, "**.signin.aws.amazon.com"), paths)
    return ""


def gcloud(text: str, found: Findings) -> str:
    """JSON, alone or inside gcloud's SQLite file."""
    for value in json_strings(text, "private_key"):
        found.watch(value)
    endpoints = json_strings(text, "token_uri|token_url|token_info_url|revoke_url")
    for value in json_strings(text, "refresh_token"):
        found.watch(value, services(*_GOOGLE), _GOOGLE_TOKEN_PATHS)
        for endpoint in endpoints:
            found.watch(value, services(endpoint), ("/" + endpoint.split("/", 3)[-1],))
    for value in re.findall(r"ya29\.[\w.-]+", text):
        found.watch(value, services("**.googleapis.com"))
    return ""


def azure(text: str, found: Findings) -> str:
    """MSAL's token cache, and the entries of service principals."""
    for value in json_strings(text, "secret|client_secret|accessToken|refreshToken"):
        found.watch(value, services(*_AZURE_LOGIN), (ANY_PATH,))
        found.watch(value, services(*_AZURE))
    return ""
