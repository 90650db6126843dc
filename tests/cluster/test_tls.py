"""TLS through Dask's own configuration."""

import datetime
import json

import dask.config
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from bigkrr import ClusterError, Job
from tests.cluster.fits import JOB, X, Y, assert_right, fit
from tests.cluster.processes import Processes


def make_certificate(path):
    """A self-signed certificate and its key, in one file."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return str(path)


def test_a_tls_cluster_works_and_refuses_strangers(tmp_path):
    ours, theirs = make_certificate(tmp_path / "ours.pem"), make_certificate(tmp_path / "theirs.pem")
    tls = {"ca-file": ours, "scheduler": {"cert": ours}, "worker": {"cert": ours}}
    (tmp_path / "dask.json").write_text(json.dumps({"distributed": {"comm": {"tls": tls}}}))
    environment = {"DASK_CONFIG": str(tmp_path / "dask.json")}

    def identity(certificate):
        settings = {"tls.ca-file": ours, "tls.client.cert": certificate}
        return dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()})

    with identity(ours), Processes(tmp_path / "cluster", protocol="tls", environment=environment) as cluster:
        cluster.scale(1)
        assert cluster.address.startswith("tls://")
        assert_right(fit(client=cluster.address, rank=150))
        places = {"workdir": tmp_path / "work", "out": tmp_path / "model", "scheduler_file": cluster.file}
        assert_right(Job(X, y=Y, **{**JOB, "rank": 150}, **places).submit().result(timeout=120))

        plain = cluster.address.replace("tls://", "tcp://")
        for certificate, address in ((None, cluster.address), (theirs, cluster.address), (None, plain)):
            with (
                identity(certificate),
                dask.config.set({"distributed.comm.timeouts.connect": "0.5s"}),
                pytest.raises(ClusterError, match=r"Cannot connect .* certificate"),
            ):
                fit(client=address)
        assert "PRIVATE KEY" not in cluster.logs()
