"""Fetches secrets from where the settings say they are, and keeps them out of what we print."""

import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ftrl_stream.errors import SettingsError

_REFERENCE = re.compile(r"\$\{(env|file):([^}]+)\}")
_SECRET_NAME = re.compile(r"password|passphrase|secret|key\.pem|jaas|oauthbearer\.config")


def resolve_references(client: Mapping[str, Any]) -> dict[str, Any]:
    """`client` with each `${env:NAME}` and `${file:PATH}` filled in. Raises `SettingsError`."""
    return {
        name: _REFERENCE.sub(_fetch, value) if isinstance(value, str) else value
        for name, value in client.items()
    }


def _fetch(reference: re.Match[str]) -> str:
    source, name = reference.groups()
    try:
        return os.environ[name] if source == "env" else Path(name).read_text("utf-8").rstrip("\r\n")
    except KeyError:
        cause = "that variable is not set"
    except OSError as error:
        cause = f"the file cannot be read: {error.strerror}"
    except ValueError:
        cause = "the file is not text in UTF-8"
    raise SettingsError(f"[kafka.client] refers to {reference[0]}, but {cause}.")


def redact(text: str, client: Mapping[str, Any]) -> str:
    """`text` without any of the secrets among the `client` settings."""
    secrets = (str(value) for name, value in client.items() if _SECRET_NAME.search(name))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return text


def load_oauth_callback(name: str) -> Callable[[str | None], Any]:
    """The function that `module:function` names. Raises `SettingsError`."""
    try:
        callback = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f'kafka.oauth_callback = "{name}" cannot be loaded: {error}.\n'
            "Install that module, or put its folder on PYTHONPATH."
        ) from None

    def fetch_token(config: str | None) -> Any:
        try:
            return callback(config)
        except Exception as error:
            # The client prints what we raise, and an HTTP library's message may quote a secret.
            raise RuntimeError(f"{name} raised {type(error).__name__}") from None

    return fetch_token
