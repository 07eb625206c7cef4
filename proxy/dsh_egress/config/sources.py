"""Finds the layers, and keeps the effective policy current. A bad change never replaces a good policy."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from dsh_egress.config.accepted import Accepted
from dsh_egress.config.grants import GrantStore, StandingGrant
from dsh_egress.config.network import network_for, require_parent_to_resolve
from dsh_egress.config.permits import require_permits, unused_proxy_notice
from dsh_egress.config.policy_source import PolicySource
from dsh_egress.config.settings import Settings, user_policy_path
from dsh_egress.messages import UserError, explain, say
from dsh_egress.model.client import Client
from dsh_egress.policy.file import SHIPPED_NAMES, PolicyFile, parse_policy
from dsh_egress.policy.layers import Layer, Policy, Role, only_tightens
from dsh_egress.policy.rule_text import GRANTED, file_of_rules, parse_rule, rule_for

ORGANISATION_POLICY = Path("/etc/dsh-egress/policy.yaml")
PROJECT_POLICY = ".dsh-egress.yaml"
EXPIRY_WARNING_SECONDS = 7 * 86400


class Sources:
    def __init__(
        self,
        settings: Settings,
        tell: Callable[[str], None] = say,
        accepted: Accepted | None = None,
        client: Client | None = None,
    ) -> None:
        """With `accepted`, a project's policy that has been loosened or removed stands until the user accepts that.
        With a `client`, the policy is for that one alone."""
        self.tell = tell
        self._settings, self._client = settings, client
        self._told: set[str] = set()
        places = [
            (Role.ORGANISATION, str(ORGANISATION_POLICY)),
            *((Role.COMMAND_LINE, name) for name in settings.policy),
            (Role.USER, str(user_policy_path())),
            *((Role.PROJECT, name) for name in _project_files()),
        ]
        self.places = [PolicySource(role, name, settings, lambda text: self.tell(text)) for role, name in places]
        self.earlier: dict[str, list[PolicyFile]] = {}
        """By path, the earlier and stricter texts of the project's policies."""
        if accepted:
            self._recall(accepted)
        self._given = [_given_rule(text) for text in settings.allow]
        self.project = project_directories()[-1]
        self.policy_flags = [
            name if name in SHIPPED_NAMES or "://" in name else os.path.abspath(name) for name in settings.policy
        ]
        self.store = GrantStore(settings.state_dir) if accepted else None
        self.run_grants: list[StandingGrant] = []
        self.grants = self._grants()
        """Those in force, as of the last `refresh`."""
        self._layers, self._rules = self._present(), [*self._given, *(grant.rule for grant in self.grants)]
        self.policy = self._combine(time.time())
        require_permits(settings, self.policy)
        self.network = network_for(settings, self.policy.base)
        require_parent_to_resolve(settings, self.network)
        if self._given and not any(layer.takes_grants for layer in self.policy.layers):
            raise UserError(f"--allow cannot loosen {self.policy.base.file.name}. Its owner can add the rule.")
        self._loaded_at = time.time()
        self._warn()

    @property
    def confirmed_at(self) -> float:
        """When a policy server last vouched for the policy, or else when it was loaded."""
        return min((place.remote.confirmed_at for place in self.places if place.remote), default=self._loaded_at)

    @property
    def has_rejected(self) -> bool:
        return any(place.has_rejected for place in self.places)

    def refresh(self, force: bool = False, now: float | None = None) -> Policy:
        now = time.time() if now is None else now
        for place in self.places:
            try:
                place.refresh(force)
            except UserError as error:
                self.tell(f"{error}\nThe last good policy stays in force.")
        try:
            self.grants = self._grants()
        except (UserError, OSError) as error:
            self.grants = list(self.run_grants)
            self._tell_once(explain(error))
        layers, rules = self._present(), [*self._given, *(grant.rule for grant in self.grants)]
        files_changed = list(map(_version, layers)) != list(map(_version, self._layers))
        if files_changed or rules != self._rules or now >= self.policy.next_rule_ends:
            self._layers, self._rules = layers, rules
            self.policy = self._combine(now)
            if files_changed:
                self._follow_base()
            self._loaded_at = time.time()
            revision = self.policy.base.file.document.revision
            if files_changed:
                self.tell(f"policy {self.policy.digest} is in force" + (f" (revision {revision})" if revision else ""))
        self._warn()
        return self.policy

    def _follow_base(self) -> None:
        """A new policy wins over a setting that it no longer permits."""
        try:
            network = network_for(self._settings, self.policy.base)
            network.require_roots()
            self.network = network
            require_permits(self._settings, self.policy)
        except (UserError, OSError) as error:
            self.tell(explain(error))

    def settle(self) -> None:
        """Before a fork: a download's thread would not survive it."""
        for place in self.places:
            if place.remote:
                place.remote.forget_download()

    def project_texts(self, with_earlier: bool) -> dict[str, list[str]]:
        """By path, the project's policies that are in force."""
        files = {path: list(earlier) if with_earlier else [] for path, earlier in self.earlier.items()}
        for path, file in self._project_files().items():
            files.setdefault(str(path), []).extend(filter(None, [file]))
        texts = {path: [file.data.decode("latin-1") for file in versions] for path, versions in files.items()}
        return {path: found for path, found in texts.items() if found or path in self.earlier}

    def _project_files(self) -> dict[Path, PolicyFile | None]:
        places = [place for place in self.places if place.role is Role.PROJECT]
        return {Path(os.path.normpath(place.path)): place.file for place in places if place.path}

    def _recall(self, accepted: Accepted) -> None:
        current = self._project_files()
        for path, texts in accepted.standing_policies(Path.cwd(), list(current)).items():
            now = current.get(Path(path))
            newest = now.document if now else parse_policy(b"version: 1", path).document
            versions = [parse_policy(text.encode("latin-1"), f"{path} as it was") for text in texts]
            if stricter := [file for file in versions if not only_tightens(file.document, newest)]:
                self.earlier[path] = stricter
                change = "loosened" if now else "removed"
                self.tell(f"{path} was {change}, so its earlier rules stand. If you meant that, run: dsh-egress accept")

    def _grants(self) -> list[StandingGrant]:
        stored = self.store.read() if self.store else []
        return [*(grant for grant in stored if grant.applies(self.project, self.policy_flags)), *self.run_grants]

    def _present(self) -> list[Layer]:
        layers = [layer for place in self.places if (layer := place.layer)]
        return layers + [Layer(Role.PROJECT, file) for versions in self.earlier.values() for file in versions]

    def _combine(self, now: float) -> Policy:
        return Policy(self._layers, file_of_rules(GRANTED, self._rules), self._client, now)

    def _warn(self) -> None:
        notices = list(self.policy.ignored_grants()) if self.policy.digest not in self._told else []
        self._told.add(self.policy.digest)
        notices += filter(None, [unused_proxy_notice(self.policy)])
        notices += [text for layer in self.policy.layers for one in layer.file.lists.values() for text in one.problems]
        if self.policy.expiry:
            moment, layer = self.policy.expiry
            left = moment.timestamp() - time.time()
            when = f"{moment:%Y-%m-%d %H:%M %Z}"
            if left <= 0:
                notices.append(f"{layer.file.name} expired on {when}: all traffic is refused until it is renewed")
            elif left < EXPIRY_WARNING_SECONDS:
                notices.append(f"{layer.file.name} expires on {when}; from then on all traffic is refused")
        for notice in notices:
            self._tell_once(notice)

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            self.tell(notice)


def _given_rule(text: str) -> str:
    try:
        rule = text if text.startswith("{") else rule_for("allow", text)
        parse_rule("allow", rule)
    except UserError as error:
        raise UserError(f"--allow: {error}") from None
    return " ".join(rule.splitlines())


def _version(layer: Layer) -> tuple[str, str]:
    return layer.file.version, layer.pointer.digest if layer.pointer else ""


def project_directories() -> list[Path]:
    """The working directory and, inside a git repository, each directory up to its root."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise UserError("the working directory no longer exists: change to another") from None
    upwards = [here, *here.parents]
    levels = next((level for level, place in enumerate(upwards) if os.path.exists(place / ".git")), 0)
    return upwards[: levels + 1]


def _project_files() -> list[str]:
    return ["../" * level + PROJECT_POLICY for level in range(len(project_directories()))]
