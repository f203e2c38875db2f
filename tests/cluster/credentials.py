"""Certificates, tokens and a database password, made afresh for each run."""

import json
import secrets
import subprocess


class Credentials:
    """Two authorities: `ca` signs `proxy`, `replica` and `client`; `other-ca` signs `stranger`."""

    def __init__(self, folder):
        self.folder = folder
        self.tokens = {tenant: secrets.token_hex(16) for tenant in ("ours", "theirs")}
        self.wrong_token = secrets.token_hex(16)
        self.database_password = secrets.token_hex(16)

        self.tenants_file = folder / "tenants.json"
        tenants = [{"name": name, "tokens": [token]} for name, token in self.tokens.items()]
        self.tenants_file.write_text(json.dumps({"tenants": tenants}))
        self.token_file = folder / "token"
        self.token_file.write_text(self.tokens["ours"] + "\n")

        self._certify("ca")
        self._certify("other-ca")
        self._certify("proxy", "ca", "IP:127.0.0.1")
        self._certify("replica", "ca", "DNS:quantd,IP:127.0.0.1")
        self._certify("client", "ca", "DNS:client")
        self._certify("stranger", "other-ca", "DNS:quantd,IP:127.0.0.1")

    def cert(self, name):
        return self.folder / f"{name}.pem"

    def key(self, name):
        return self.folder / f"{name}.pem.key"

    def leaked_in(self, text):
        keys = [path.read_text().splitlines()[1] for path in self.folder.glob("*.key")]
        hidden = [*self.tokens.values(), self.wrong_token, self.database_password, *keys]
        return [secret for secret in hidden if secret in text]

    def _certify(self, name, authority=None, names=None):
        command = ["openssl", "req", "-x509", "-days", "2", "-subj", f"/CN={name}", "-nodes"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-out", self.cert(name), "-keyout", self.key(name)]
        if authority:
            command += ["-CA", self.cert(authority), "-CAkey", self.key(authority)]
            command += ["-addext", "basicConstraints=CA:FALSE"]
            command += ["-addext", f"subjectAltName={names}"]
        subprocess.run(command, check=True, capture_output=True)
