"""Reads the files under `tls`, and says what is wrong with them."""

import ssl
import time
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from gateway.config.load import ConfigError
from gateway.config.settings import Tls

_system_trust = cache(ssl.create_default_context)  # reading the system's CAs takes tens of milliseconds


def server_context(tls: Tls) -> ssl.SSLContext | None:
    """None for plain HTTP. Raises ConfigError."""

    def no_passphrase() -> NoReturn:  # OpenSSL would ask for it on the terminal
        raise ConfigError(f"tls.key: {tls.key} has a passphrase; `openssl pkey` writes a copy without")

    if not (tls.cert and tls.key):
        return None
    if ssl.cert_time_to_seconds(end := _decoded(tls.cert)["notAfter"]) < time.time():
        raise ConfigError(f"tls.cert: {tls.cert} expired on {end}; renew it")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    _require("key", tls.key, b"PRIVATE KEY")
    try:
        context.load_cert_chain(tls.cert, tls.key, no_passphrase)
    except OSError as error:
        why = getattr(error, "reason", None) or "one is damaged or cut short"
        why = "the key is not this certificate's" if "MISMATCH" in why or "ASSIGNED" in why else why
        raise ConfigError(f"tls: {tls.cert} and {tls.key} cannot be used: {why}") from None
    return context


def trust_in_nodes(tls: Tls) -> ssl.SSLContext:
    """Raises ConfigError."""
    return _trusting("ca", tls.ca) if tls.ca else _system_trust()


def trust_in_gateway(tls: Tls, own: bool) -> ssl.SSLContext:
    """For a command, which knows the config's `own` gateway by its certificate, at any address."""
    if not (own and tls.cert):
        return ssl.create_default_context()
    context = _trusting("cert", tls.cert)
    context.check_hostname = False
    return context


def host_in(cert: Path, address: str) -> str:
    """The host that clients should use: `address`, unless the certificate is only for others."""
    names = [
        name.lower()
        for kind, name in _decoded(cert).get("subjectAltName", ())
        if kind in ("DNS", "IP Address")
    ]
    return address if address in names else next((name for name in names if "*" not in name), address)


def _trusting(key: str, file: Path) -> ssl.SSLContext:
    _require(key, file, b"CERTIFICATE")
    try:
        context = ssl.create_default_context(cafile=file)
    except OSError:
        raise ConfigError(f"tls.{key}: {file} is damaged or cut short") from None
    # What is listed need not be a root. Python 3.13's strict mode would refuse many a home-made CA.
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _decoded(cert: Path) -> Any:
    _require("cert", cert, b"CERTIFICATE")
    try:
        return ssl._ssl._test_decode_cert(str(cert))  # type: ignore[attr-defined]  # there is no public way
    except OSError:
        raise ConfigError(f"tls.cert: {cert} is damaged or cut short") from None


def _require(key: str, file: Path, label: bytes) -> None:
    """OpenSSL's errors name neither the file nor what it lacks."""
    try:
        if label + b"-----" not in file.read_bytes():
            raise ConfigError(f"tls.{key}: {file} holds no {label.decode().lower()} in PEM format")
    except OSError as error:
        raise ConfigError(f"tls.{key}: {file}: {error.strerror}") from None
