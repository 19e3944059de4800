"""A private CA, made with the openssl command."""

import ssl
import subprocess

_NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"


class Authority:
    def __init__(self, folder, name="ca"):
        self.folder, self.cert, self._key = folder, folder / f"{name}.crt", folder / f"{name}.key"
        self._make(name, "-addext", "keyUsage=keyCertSign")

    def issue(self, name, valid_for="IP:127.0.0.1"):
        """The config's `tls` for a new certificate, whose common name is `name`."""
        extensions = ("-addext", f"subjectAltName={valid_for}", "-addext", "basicConstraints=CA:false")
        return self._make(name, "-CA", self.cert, "-CAkey", self._key, *extensions)

    def trust(self):
        return ssl.create_default_context(cafile=self.cert)

    def _make(self, name, *more):
        cert, key = (str(self.folder / f"{name}.{suffix}") for suffix in ("crt", "key"))
        command = [*_NEW.split(), "-subj", f"/CN={name}", "-out", cert, "-keyout", key, *more]
        subprocess.run(command, check=True, capture_output=True)
        return {"cert": cert, "key": key}
