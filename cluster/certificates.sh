#!/bin/sh
# Make one TLS identity for a whole cluster, and the Dask configuration that demands it.
#     sh certificates.sh FOLDER && export DASK_CONFIG=FOLDER/dask.yaml
# Whoever can read FOLDER can run code on the cluster.
set -eu
umask 077
mkdir -p "$1"
cd "$1"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=dask \
    -keyout key.pem -out cert.pem
cat > dask.yaml <<END
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: "$PWD/cert.pem"
      scheduler: &identity {cert: "$PWD/cert.pem", key: "$PWD/key.pem"}
      worker: *identity
      client: *identity
END
