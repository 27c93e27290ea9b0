"""A throwaway authority, and one certificate that servers and clients on loopback all show."""

import trustme


class Certificates:
    def __init__(self, directory):
        authority, self.ca, self.pem = trustme.CA(), directory / "ca.pem", directory / "both.pem"
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.pem)

    def redis_settings(self, port):
        files = {"cert": self.pem, "key": self.pem, "ca-cert": self.ca}
        return f"tls-port {port}", *(f"tls-{kind}-file {path}" for kind, path in files.items())

    def redis_url(self, port):
        return f"rediss://127.0.0.1:{port}?ssl_ca_certs={self.ca}&ssl_certfile={self.pem}"

    @property
    def service_settings(self):
        return {"tls_cert_file": self.pem, "tls_key_file": self.pem, "tls_client_ca_file": self.ca}

    @property
    def client_settings(self):
        return {"ca_file": self.ca, "cert_file": self.pem, "key_file": self.pem}
