"""Secrets on macOS. Seatbelt can deny a path but not replace it, so variables point tools at their copies."""

import contextlib
from pathlib import Path

from dsh_egress.sandbox.run_directory import RunDirectory
from dsh_egress.secrets.inventory import CredentialFile, Inventory, Treatment

# By store and file name: the variable that moves that file.
_FILE_VARIABLES = {
    ("netrc", ".netrc"): "NETRC",
    ("npm", ".npmrc"): "NPM_CONFIG_USERCONFIG",
    ("huggingface", "token"): "HF_TOKEN_PATH",
    ("kube", "config"): "KUBECONFIG",
}
_DIRECTORY_VARIABLES = {"dsh": "DSH_HOME", "gh": "GH_CONFIG_DIR", "docker": "DOCKER_CONFIG"}


class Copies:
    def __init__(self, inventory: Inventory, directory: RunDirectory) -> None:
        self._inventory, self._directory = inventory, directory.path
        places = {place.resolve(): store.name for store in inventory.guarded for place in store.directories}
        mirrors = [mirror for mirror in directory.mirrors(inventory) if places[mirror.real] in _DIRECTORY_VARIABLES]
        self._mirrors = {_DIRECTORY_VARIABLES[places[mirror.real]]: mirror for mirror in mirrors}
        self._copies: dict[str, Path] = {}
        self.refresh()

    def variables(self) -> dict[str, str]:
        copies = self._copies | {name: mirror.copy for name, mirror in self._mirrors.items()}
        return {name: str(path) for name, path in copies.items()}

    def writable(self) -> list[Path]:
        return [mirror.copy for mirror in self._mirrors.values()]

    def denied(self) -> list[Path]:
        """Seatbelt goes by path, so this holds for a store that is made or replaced later too."""
        hidden = self._inventory.hidden()
        files = self._inventory.files(hidden).values()
        # ssh's configuration holds no secret, and ssh must read it where it is.
        masked = [file.real for file in files if file.treatment is Treatment.HIDDEN or _is_swapped_secret(file)]
        later = [path.resolve() for store in self._inventory.guarded for path in store.hidden]
        return list(dict.fromkeys([*hidden, *masked, *later]))

    def refresh(self) -> None:
        for mirror in self._mirrors.values():
            mirror.save()
        hidden = self._inventory.hidden()
        files = self._inventory.files(hidden)
        for mirror in self._mirrors.values():
            for entry in mirror.to_pass_through(()):
                with contextlib.suppress(FileExistsError):
                    (mirror.copy / entry.name).symlink_to(entry.path)
                mirror.passed_through.add(entry.name)
            mirror.show({path.parent.resolve() / path.name: file for path, file in files.items()}, hidden)
        for path, file in files.items():
            if (name := _FILE_VARIABLES.get((file.found.store, path.name))) and _is_swapped_secret(file):
                self._copies[name] = self._directory / name
                self._copies[name].write_bytes(file.copy)


def _is_swapped_secret(file: CredentialFile) -> bool:
    return file.treatment is Treatment.SWAPPED and bool(file.found.secrets)
