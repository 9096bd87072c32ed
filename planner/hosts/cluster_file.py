"""The cluster's file and key, as `planner up` keeps them."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.errors import ConfigError
from planner.protocol.credentials import Credentials
from planner.protocol.transport import join_address
from planner.spec.cluster import Cluster, split_address
from planner.spec.files import replacing, write_text
from planner.spec.jsonc import JsonFile
from planner.spec.jsonc_edit import edited


def _text(data: Mapping[str, Any]) -> str:
    """One device on each line."""

    def value(key: str) -> str:
        if isinstance(data[key], list) and data[key]:
            return "[\n" + ",\n".join(f"    {json.dumps(each, ensure_ascii=False)}" for each in data[key]) + "\n  ]"
        return json.dumps(data[key], ensure_ascii=False)

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {value(key)}" for key in data) + "\n}\n"


class ClusterFile:
    """A file's data, of which all is kept that `planner up` does not set."""

    def __init__(self, path: Path) -> None:
        self.path, self._own_key = path, path.with_name(f"{path.stem}.up.key")
        self._data: dict[str, Any] = {"key": self._own_key.name, "devices": []}
        self._saved: str | None = None
        self.key_path = self._own_key.absolute()
        if path.exists():
            self.key_path = Path(Cluster.load(path).key or self.key_path)
            data = JsonFile.read(path, Cluster.max_file_bytes).parse()
            self._typed = path.read_bytes()
            self._data, self._saved = data | {"key": data.get("key") or self._own_key.name}, _text(data)

    @property
    def is_new(self) -> bool:
        return self._saved is None

    @property
    def _devices(self) -> list[dict[str, Any]]:
        return self._data["devices"]

    @property
    def hosts(self) -> list[str]:
        """The hosts that `planner up` has set up."""
        return list(dict.fromkeys(device["ssh"] for device in self._devices if device.get("ssh")))

    def key(self) -> Credentials:
        """The cluster's. One that is `planner up`'s own is made if it is not there."""
        if self.key_path.name == self._own_key.name and not self.key_path.exists():
            Credentials.generate().save(self.key_path)
        return Credentials.load(self.key_path)

    def remove_key(self) -> bool:
        """Delete a key that `planner up` has made, unless a worker that it did not start needs it."""
        needed = any(not each.get("ssh") and (each.get("address") or each.get("inbound")) for each in self._devices)
        if removed := not needed and self.key_path.name == self._own_key.name and self._own_key.exists():
            self._own_key.unlink()
        return removed

    def _entry(self, host: str, device: str) -> dict[str, Any] | None:
        return next((each for each in self._devices if (each.get("ssh"), each.get("device")) == (host, device)), None)

    def port_of(self, host: str, device: str) -> int | None:
        """The port that the file gives for a worker."""
        entry = self._entry(host, device)
        return split_address(entry["address"].strip())[1] if entry and entry.get("address") else None

    def add_local(self, device: str) -> None:
        """List a GPU of this machine."""
        self._devices.append({"name": self._new_name(f"gpu{device.partition(':')[2]}"), "device": device})

    def note(self, host: str, reached_as: str, ports: Mapping[str, int], started: list[str]) -> list[str]:
        """List a host's workers in place of its earlier ones, and give their names. An address that the user has
        changed stays, unless its worker has had to take another port."""
        self._devices[:] = [each for each in self._devices if each.get("ssh") != host or each.get("device") in ports]
        label, names = host.rpartition("@")[2], []
        label = label if re.fullmatch(r"[\d.]+|.*:.*", label) else label.partition(".")[0]
        for device, port in sorted(ports.items()):
            address = join_address(reached_as, port)
            entry = self._entry(host, device) or next((e for e in self._devices if e.get("address") == address), None)
            if entry is None:
                name = self._new_name(f"{label}-{device.partition(':')[2]}" if len(ports) > 1 else label)
                self._devices.append(entry := {"name": name, "address": address})
            elif device in started and self.port_of(host, device) != port:
                entry["address"] = join_address(split_address(entry.get("address", address).strip())[0], port)
            entry |= {"device": device, "ssh": host}
            names.append(entry["name"])
        return names

    def _new_name(self, wanted: str) -> str:
        taken = {device["name"] for device in self._devices}
        return next(
            n for n in itertools.chain([wanted], (f"{wanted}.{i}" for i in itertools.count(2))) if n not in taken
        )

    def cluster(self) -> Cluster:
        """What the file is about to say."""
        try:
            return Cluster.load(self._data | {"key": str(self.key_path)}).kept_in(self.path)
        except ConfigError as error:
            raise ConfigError(f"The workers run, but {self.path} cannot list them. {error}") from None

    def save(self) -> None:
        """Write what has changed into the file. Its comments, layout, encoding and mode stay."""
        if self._saved is None:
            write_text(self.path, _text(self._data))
        elif _text(self._data) != self._saved:
            encoding = json.detect_encoding(self._typed)
            with replacing(self.path) as scratch:
                scratch.write_bytes(edited(self._typed.decode(encoding), self._data).encode(encoding))
