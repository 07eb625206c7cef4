"""Where tools keep credentials. docs/secrets.md lists the same for users."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dsh_egress.secrets.findings import Reader
from dsh_egress.secrets.formats import clouds, keys, kube, logins, packages, variables

"""Each of these stores is shown to the program of the same name, which cannot work without it."""


@dataclass(frozen=True)
class Store:
    name: str
    """What `--show-secret` calls it."""
    swapped: Mapping[Path, Reader] = field(default_factory=dict)
    """The command sees a copy of each, with placeholders. A path's last parts may be globs."""
    hidden: tuple[Path, ...] = ()
    watched: Mapping[Path, Reader] = field(default_factory=dict)
    """Read for the tripwire alone."""
    variables: tuple[str, ...] = ()
    """Removed from the command's environment."""
    opened: tuple[str, ...] = ()
    """Files in a hidden directory that the tool opens first, by which we notice that it was wanted."""
    directories: Mapping[Path, tuple[str, ...]] = field(default_factory=dict)
    """Mirrored whole, so that no refresh can uncover a file. Each with the globs of the other files to show."""


def stores(environ: Mapping[str, str], dsh_home: Path) -> list[Store]:
    home = Path.home()
    config = Path(environ.get("XDG_CONFIG_HOME") or home / ".config")
    data = Path(environ.get("XDG_DATA_HOME") or home / ".local/share")
    cache = Path(environ.get("XDG_CACHE_HOME") or home / ".cache")
    library = home / "Library/Application Support"

    def named(*names: str) -> list[Path]:
        parts = [part for name in names for part in environ.get(name, "").split(":") if part]
        return [Path(os.path.expanduser(part)).absolute() for part in parts]

    def under(directories: Iterable[Path], names: str) -> tuple[Path, ...]:
        return tuple(directory / name.replace("_SPACE_", " ") for directory in directories for name in names.split())

    def read(reader: Reader, *paths: Path) -> dict[Path, Reader]:
        return dict.fromkeys(paths, reader)

    gh = [config / "gh", *named("GH_CONFIG_DIR")]
    docker = [home / ".docker", *named("DOCKER_CONFIG")]
    gcloud = [config / "gcloud", *named("CLOUDSDK_CONFIG")]
    azure = [home / ".azure", *named("AZURE_CONFIG_DIR")]
    aws_files = named("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
    google_files = named("GOOGLE_APPLICATION_CREDENTIALS")
    hugging_face = [cache / "huggingface", home / ".huggingface", *named("HF_HOME")]
    chromes = (
        "google-chrome google-chrome-beta google-chrome-unstable chromium BraveSoftware microsoft-edge vivaldi opera"
    )
    return [
        Store(
            "dsh",
            read(variables.dsh_credentials, dsh_home / ".credentials.yaml")
            | read(variables.dsh_dotenv, dsh_home / ".env"),
            watched=read(variables.dsh_user_id, dsh_home / ".anonymous-user-id"),
            directories={dsh_home: ("*",)},
        ),
        Store(
            "ssh",
            read(keys.ssh_config, home / ".ssh/config") | read(keys.private_key, *under([home], ".ssh/* .ssh/*/*")),
            directories={home / ".ssh": ("*",)},
        ),
        Store("netrc", read(logins.netrc, home / ".netrc", home / "_netrc", *named("NETRC"))),
        Store(
            "git",
            read(
                logins.urls,
                *under([home], ".git-credentials .gitconfig"),
                *under([config], "git/credentials git/config"),
            ),
            directories={config / "git": ("*",)},
        ),
        Store(
            "npm",
            read(packages.npmrc, home / ".npmrc", *under([config], "pnpm/rc pnpm/auth.ini"))
            | read(packages.npmrc, *named("NPM_CONFIG_USERCONFIG", "npm_config_userconfig"))
            | read(packages.yarnrc, home / ".yarnrc.yml"),
        ),
        Store(
            "pypi",
            read(packages.pypirc, home / ".pypirc")
            | read(logins.urls, *under([home], ".pip/pip.conf .condarc"), *under([config], "pip/pip.conf uv/uv.toml"))
            | read(logins.urls, *named("PIP_CONFIG_FILE")),
            hidden=(config / "pypoetry/auth.toml", data / "uv/credentials"),
        ),
        Store(
            "cargo",
            read(packages.cargo, *under([home / ".cargo", *named("CARGO_HOME")], "credentials.toml credentials")),
        ),
        Store("maven", read(packages.maven, home / ".m2/settings.xml")),
        Store("gh", read(logins.gh, *under(gh, "hosts.yml")), directories=dict.fromkeys(gh, ("config.yml",))),
        Store(
            "docker",
            read(logins.docker, *under(docker, "config.json"), config / "containers/auth.json"),
            hidden=under(docker, "trust/private contexts/tls machine"),
            directories=dict.fromkeys(docker, ("daemon.json", "ca.pem", "cert.pem")),
        ),
        Store(
            "huggingface",
            read(logins.hugging_face, *under(hugging_face, "token stored_tokens"), *named("HF_TOKEN_PATH")),
        ),
        Store(
            "kube",
            read(kube.kubeconfig, *under([home], ".kube/config .kube/*.yaml .kube/*.yml"), *named("KUBECONFIG")),
            hidden=under([home], ".kube/cache/oidc-login .kube/cache/kubelogin"),
            directories={home / ".kube": ("*.crt", "kuberc")},
        ),
        Store(
            "aws",
            hidden=(home / ".aws", *aws_files),
            watched=read(clouds.aws, *under([home], ".aws/credentials .aws/config"), *aws_files)
            | read(clouds.aws_cache, home / ".aws/*/cache/*.json"),
            variables=("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN", "AWS_ACCESS_KEY_ID"),
            opened=("config", "credentials"),
        ),
        Store(
            "gcloud",
            hidden=(*gcloud, *google_files, home / ".boto"),
            watched=read(clouds.gcloud, *under(gcloud, "*.json *.db legacy_credentials/*/adc.json"), *google_files),
            variables=("GOOGLE_CREDENTIALS", "CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_OAUTH_ACCESS_TOKEN"),
            opened=("application_default_credentials.json", "active_config"),
        ),
        Store(
            "azure",
            hidden=tuple(azure),
            watched=read(clouds.azure, *under(azure, "msal_token_cache.json service_principal_entries.json")),
            variables=("AZURE_CLIENT_SECRET", "ARM_CLIENT_SECRET", "AZURE_STORAGE_KEY"),
            opened=("config",),
        ),
        Store(
            "cloud",
            hidden=under([home], ".oci .aliyun .tccli .volcengine .s3cfg .vault-token .fly/config.yml .databrickscfg")
            + under([home], ".terraformrc .terraform.d/credentials.tfrc.json .pulumi/credentials.json .gem/credentials")
            + under([config], "doctl hcloud rclone netlify .wrangler glab-cli hub stripe helm/registry")
            + under([data], "com.vercel.cli"),
            opened=("config", "config.json", "config.yaml", "config.yml", "rclone.conf"),
        ),
        Store("databases", hidden=under([home], ".pgpass .my.cnf .mylogin.cnf")),
        Store(
            "certificates",
            hidden=under([home], ".pki .postgresql/postgresql.key .minikube/ca.key .minikube/certs .cert .step/secrets")
            + under([data], "pki mkcert/rootCA-key.pem"),
        ),
        Store(
            "gnupg",
            hidden=under([home / ".gnupg", *named("GNUPGHOME")], "private-keys-v1.d secring.gpg openpgp-revocs.d"),
        ),
        Store(
            "keyrings",
            hidden=under([home], ".password-store Library/Keychains")
            + under([data], "keyrings kwalletd python_keyring gopass")
            + under([config], "op 1Password Bitwarden Bitwarden_SPACE_CLI sops/age"),
            opened=(".gpg-id", "keys.txt"),
        ),
        Store(
            "browsers",
            hidden=under([config], f"{chromes} mozilla Slack discord Signal")
            + under(
                [home], ".mozilla .thunderbird .librewolf snap/firefox snap/chromium Library/Safari Library/Cookies"
            )
            + under(
                [home / ".var/app"], "org.mozilla.firefox com.google.Chrome org.chromium.Chromium com.brave.Browser"
            )
            + under([library], "Google/Chrome Chromium BraveSoftware Microsoft_SPACE_Edge Firefox"),
        ),
        Store(
            "wallets",
            hidden=under([home], ".bitcoin .electrum .ethereum/keystore .foundry/keystores Monero/wallets")
            + under([config, library], "solana Exodus Ledger_SPACE_Live"),
            opened=("id.json",),
        ),
        Store(
            "history",
            hidden=under([home], ".bash_history .zsh_history .zhistory .histfile .history .sh_history .viminfo")
            + under([home], ".python_history .node_repl_history .psql_history .mysql_history .sqlite_history")
            + under([home], ".rediscli_history .zsh_sessions .bash_sessions")
            + under([data], "fish/fish_history atuin")
            + tuple(named("HISTFILE")),
        ),
        Store("claude", hidden=(home / ".claude/.credentials.json",)),
        Store("codex", hidden=(home / ".codex/auth.json",)),
        Store("gemini", hidden=(home / ".gemini/oauth_creds.json",)),
    ]
