"""Which slices of the traffic an example is in.

Examples carry no text, so a slice is known by its token's hash, and named from recent messages.
"""

import json

import mmh3
import numpy as np
from msgspec.structs import replace

from ftrl_stream.config import FeatureSpec
from ftrl_stream.config.settings import MetricsSettings
from ftrl_stream.errors import SettingsError
from ftrl_stream.events import Array, Messages, Texts
from ftrl_stream.features.recent import newest_texts
from ftrl_stream.features.scanner import Scanner
from ftrl_stream.jit import inline

OTHER = "other"

# A value gets a name once this many of the sampled messages have it, so rare ones use up no names.
_SAMPLED_MESSAGES, _COMMON = 500, 5
_LONGEST_VALUE = 100
_KNOWN = np.dtype([("hash", np.int32), ("field", np.int16), ("line", np.int16)])
_KNOWN_PLACES = 2**13

Lookup = tuple[Array, Array]


class Slices:
    """Sums by slice are kept in the lines of a table. Line 0 is for all traffic."""

    def __init__(self, spec: FeatureSpec, settings: MetricsSettings) -> None:
        fields, self._most = list(dict.fromkeys(settings.slices)), settings.slice_values
        self.line_count = 1 + len(fields) * (self._most + 1)
        self.names = {line: (field, OTHER) for line, field in enumerate(fields, 1)}
        # The tokens that have a line, by open addressing, and room for one example's lines.
        self.lookup: Lookup = np.zeros(_KNOWN_PLACES, _KNOWN), np.zeros(1 + len(fields), np.int64)
        self._named: list[set[int]] = [set() for _ in fields]
        self._scanners = [
            Scanner(replace(spec, features=replace(spec.features, include=(field,), crosses=())), traced=True)
            for field in fields
        ]

    def learn_names(self, recent: list[Messages]) -> None:
        """Give a line, for good, to each common value of `recent`, while its field has lines left."""
        if not (recent and self._scanners):
            return
        sample = Messages(Texts.of(newest_texts(recent, _SAMPLED_MESSAGES)))
        for number, (scanner, named) in enumerate(zip(self._scanners, self._named, strict=True)):
            if len(named) == self._most:
                continue
            events = scanner.scan(sample)
            hashes, firsts, counts = np.unique(events.hashes, return_index=True, return_counts=True)
            for index in np.argsort(-counts, kind="stable")[: 2 * self._most]:
                if counts[index] >= _COMMON and hashes[index] not in named and len(named) < self._most:
                    message = int(events.rows["token_end"].searchsorted(firsts[index], side="right"))
                    self._name(number, int(hashes[index]), sample.take(slice(message, message + 1)))

    def _name(self, number: int, token_hash: int, message: Messages) -> None:
        scanner, (field, _) = self._scanners[number], self.names[number + 1]
        hashes = scanner.scan(message).hashes.tolist()
        token = dict(zip(hashes, scanner.last_tokens(len(hashes)), strict=True)).get(token_hash)
        value = token.text.removeprefix(f"{field}=") if token and token.field == field else OTHER
        if value == OTHER or len(value) > _LONGEST_VALUE:
            return
        known, line = self.lookup[0], len(self.names) + 1
        place = token_hash % _KNOWN_PLACES
        while known[place]["line"]:
            place = (place + 1) % _KNOWN_PLACES
        known[place] = token_hash, number + 1, line
        self.names[line] = field, value
        self._named[number].add(token_hash)


def check_slices(spec: FeatureSpec, settings: MetricsSettings) -> None:
    """Raises `SettingsError` for a field that would not give the token `field=value`."""
    for field in settings.slices:
        # Every other kind changes one of these values.
        values = ["two words", 3.5]
        hashes = Scanner(spec).scan(Messages(Texts.of([json.dumps({field: values}).encode()]))).hashes
        if "*" in field or any(mmh3.hash(f"{field}={value}") not in hashes for value in values):
            raise SettingsError(
                f'metrics.slices has "{field}", which is not a feature of the kind "category".\n'
                "Name a single field that features.include covers, and that has no other kind or job."
            )


@inline
def find_lines(known: Array, hashes: Array, lines: Array) -> None:
    """Write an example's lines: 0, then one for each field. Of a list's values, the last known one counts."""
    for field in range(len(lines)):
        lines[field] = field
    if len(lines) > 1:
        for token_hash in hashes:
            place = token_hash & (_KNOWN_PLACES - 1)
            while known[place]["line"]:
                if known[place]["hash"] == token_hash:
                    lines[known[place]["field"]] = known[place]["line"]
                place = (place + 1) & (_KNOWN_PLACES - 1)
